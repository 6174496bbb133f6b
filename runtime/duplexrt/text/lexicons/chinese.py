"""Chinese word lists. Each name has the meaning that `english.py` documents."""

# Barge-in
ACKNOWLEDGEMENTS = "[嗯恩哦噢喔啊呃哇对對是好行的呀吧]|没错|明白了?|知道了|这样"
STANDALONE_WORDS = "[？不]|谢谢|再见|你好"
ASR_HALLUCINATIONS = r"谢谢\w*"
STOP_WORD = "停"
SPEECH_WORDS = "[说讲话念读播]"
NO_WORD = "不"

# Endpointing
OPENERS = "[你您]好|喂|请问"
DANGLING_ENDING = "[，、]|([和跟在把]|因为|所以|但是|然后|那个|就是)。?"
DIGIT_SEQUENCE_ENDING = r"[零一幺二三四五六七八九]{3}\W*$"
TURN_YIELDING = "[？吗呢]|我[想要]|帮我|谢谢|再见"
DETAIL_NOUNS = "号码|地址"

# Fact retrieval
PRICE_QUESTION = "多少钱"
FREE_OF_CHARGE = "免费"

# Guardrails
_NUMBER = r"[\d零一二两三四五六七八九十百千万]"
PRICE = rf"{_NUMBER}{{1,9}}[元块]"
CLOCK_TIME = rf"([上中下]午|[早晚]上){_NUMBER}{{1,3}}点|{_NUMBER}{{1,3}}点[钟半开关]"
ACTION_CLAIM = "(已经?|马上)[为帮给][你您]"
ACTION_REQUEST = "[帮给]我(预?[订定约]|买|取消|打)"

# Consent
AFFIRMATIVES = "是的|可以|同意|允许|确认|没问题|去做|做吧"
ALWAYS_PHRASES = "以后都|总是|都|(?:不用|别)再?问我?了?"
ALWAYS_PREFIXES = ("以后都",)
CONSENT_FILLERS = "[好的吧啊嗯请]|谢谢|这一?次"
NEGATIVES = "[不别]"
REVOCATIONS = "先问我"
HEDGES = "[不别没但]|以后|如果|拒绝|吗|也许|可能|等"
SESSION_SCOPE_WORDS = "都|总是|问"

# Vision
VISION_QUERY = (
    "看[到见]了?什么|看[到见]我吗|(手[里上]|我穿|图[片里中]|照片)[^，。]{0,5}什么|这是什么(?!意思|地方)"
)
QUESTION_OPENING = "什么|谁|几[个只]"
SECOND_PERSON = "[你您]"
