"""English word lists."""

from duplexrt.text.words import build_alternation

# Barge-in (turn_detection/barge_in.py)

ACKNOWLEDGEMENTS = build_alternation(
    "m+, m+[- ]?h+m+, h+m+, uh[- ]?huh, uh, um, ah+, oh+, ooh, aha, ha(?:ha)*, ok, o?m*'?kay, yeah?, yep, yup, "
    "yes, right, alright, all right, sure, wow, cool, nice, great, good, fine, perfect, really, true, "
    "exactly, indeed, interesting, i see, got it, go on, that's right, of course"
)
# Words and marks that make even a very short utterance complete.
STANDALONE_WORDS = (
    build_alternation("no, cancel, thanks?, bye, goodbye, hello, hi, sorry, pardon, help") + r"|\?"
)
# Whisper learned these from the ends of videos, and outputs them for any sound.
ASR_HALLUCINATIONS = r"(thanks|thank you)( for watching)?|bye(\Wbye)?|you"
STOP_WORD = "stop"
# A stop command without one of these applies to the task, and not only to the speech.
SPEECH_WORDS = r"\b(talk|speak|speech|say|tell|read|explain|repeat|ask|answer|chat|rambl|babbl|interrupt)"
# A question that starts this way asks about a state, and cannot be a request to wait.
STATE_QUESTION_OPENERS = build_alternation(
    "has, have, is, are, was, were, did, does, who, where, when, which"
)
NO_WORD = "no"

# Endpointing (turn_detection/endpointing.py)

OPENERS = build_alternation(
    "hi, hello, hey, good (?:morning|afternoon|evening), excuse me, sorry, well, so, wait"
)
FUNCTION_WORDS = build_alternation(
    "a, an, the, my, your, our, their, and, or, but, because, if, of, with, to, for, from, at, about, than, "
    "am, i, i'm, i'd, i've, we're, um, uh, er, erm"
)
# A last word or mark that requires a continuation.
DANGLING_ENDING = rf"{FUNCTION_WORDS}[.\s]*|\b(an?|the|my|and)\?|\.\.\.|[,…-]"
_DIGIT_WORDS = build_alternation("zero, oh, one, two, three, four, five, six, seven, eight, nine")
DIGIT_SEQUENCE_ENDING = rf"({_DIGIT_WORDS}[ ,.-]*){{3}}$"
_REQUESTS = build_alternation(
    "need, want, would like, 'd like, i'll have, please, can (?:i|you), could (?:i|you), give me"
)
_IMPERATIVE_VERBS = build_alternation(
    "add, book, brew, bring, buy, call, cancel, change, check, close, cook, email, explain, fetch, find, follow, "
    "get, give, hand, help, lift, lock, make, move, open, order, pick, play, pour, print, put, read, remind, "
    "remove, repeat, reserve, send, set, show, sing, start, switch, take, teach, tell, text, turn, unlock"
)
_IMPERATIVE = (
    rf"(^|[.,!] ){_IMPERATIVE_VERBS}( on| off| up| down)? {build_alternation('me, us, an?, the, my, some')}"
)
_CLOSINGS = build_alternation("thanks, thank you, bye, goodbye, that(?:'s| is| was| will be) (?:all|it)")
# A question, request, imperative or closing, after which the speaker expects a reply.
TURN_YIELDING = rf"\?|{_REQUESTS}|{_IMPERATIVE}|{_CLOSINGS}"
FINITE_VERBS = build_alternation(
    r"am, is, are, was, were, has, have, had, will, \w+'(?:m|re|ve|ll), (?:it|that|there|here|he|she|what)'s"
)
# Details that people dictate in groups, with pauses between the groups.
DETAIL_NOUNS = build_alternation("number, code, address, spell, full name, date of")

# Fact retrieval (dialogue/fact_retriever.py)

# A turn that is more similar to one of these than to any fact goes to the LLM.
SMALL_TALK_EXAMPLES = (
    "Hello, good morning.",
    "Good evening.",
    "How are you today?",
    "Thank you for your help.",
    "Goodbye, see you later.",
    "Who are you? Are you a machine?",
    "What can you do?",
    "Tell me a joke or a story.",
    "Yes, please.",
    "No, that's all.",
    "What time is it now?",
)
# The LLM cannot know these things about the venue, so a similar turn never goes to it.
VENUE_QUESTION_EXAMPLES = (
    "What are the opening hours?",
    "Where is the toilet, the exit or the lift?",
    "What's the wifi password?",
    "What's the phone number or the address?",
    "Is parking available?",
    "What's on the menu today?",
    "Who is the manager?",
    "What's the weather like today?",
)
VENUE_WORDING = build_alternation(
    "here, nearby, nearest, this (?:place|building), (?:is|are) there, where (?:can|do|should), "
    "(?:can|could|may|do|am) i, (?:can|could|may|do|are) we, "
    "do you (?:have|sell|serve|take|accept|offer|do)"
)
PRICE_QUESTION = build_alternation("how much (?:is|are|for|does|do|would|will), costs?, prices?, fee, fare")
PAYMENT_QUESTION = build_alternation("charge, pay for, expensive")
TIME_QUESTION = build_alternation("what time, how late, how early, when")
FREE_OF_CHARGE = build_alternation("free, included, complimentary")
RETRIEVAL_STOPWORDS = build_alternation(
    "the, are, and, for, you, can, your, how, what, when, where, much, there, does, with, have, from"
)
INFLECTION_SUFFIX = "(ing|ed|es|s|e)$"

# Guardrails (dialogue/guardrails.py and dialogue/reply_policy.py)

_NUMBER_WORDS = build_alternation(
    r"one, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve, \w+teen, twenty, thirty, "
    "forty, fifty, sixty, seventy, eighty, ninety, hundred, thousand"
)
_NUMBER = rf"(?:(?<!\d)\d+(?:[.,:]\d+){{0,4}}|{_NUMBER_WORDS})"
_CURRENCY_SYMBOL = "[$£€¥₹]"
_CURRENCY_CODE = "usd|eur|gbp|chf|aud|cad|kr"
_CURRENCY_NAME = "dollars?|pounds?|euros?|cents?|pence|p|bucks|quid|yen|yuan|rupees?|francs?|kron[ae]r?"
PRICE = (
    rf"({_CURRENCY_SYMBOL}|\b({_CURRENCY_CODE})) ?{_NUMBER}"
    rf"|{_NUMBER} ?({_CURRENCY_SYMBOL}|({_CURRENCY_NAME}|{_CURRENCY_CODE})\b)"
)
CLOCK_TIME = (
    rf"{_NUMBER} ?([ap]\.?m\b|o['’]clock|in the (morning|afternoon|evening))|\b\d\d?:\d\d\b"
    rf"|\b(noon|midnight)\b|\b(opens?|close[sd]?|starts?|ends?|leaves?|until|till)( at| from)? {_NUMBER}"
)
DURATION = rf"\b(in|within|every)( about| around)? {_NUMBER}\S* (minutes|hours|days)\b"
FREE_CLAIM = r"(\bis|\bare|['’]s|['’]re|\bfor) free\b(?! to)|free of charge|\bno charge\b"
_ACTION_VERB_STEMS = (
    "add|arrang|book|bought|bring|brew|buy|call|cancel|chang|charg|check|confirm|connect|contact|credit"
    "|deliver|email|extend|fetch|get|got|grab|issu|look|mad|mak|notif|order|paid|pay|plac|prepar|print|process"
    "|put|refund|regist|remov|renew|replac|reschedul|reserv|reset|schedul|send|sent|set|sign|switch|text"
    "|transfer|turn|unlock|updat|do(?:ing)? (?:that|it|so)|driv|follow|lift|mov|open|pick|rais|wav"
)
_AUXILIARIES = build_alternation(
    "will, have, am, are, can, shall, just, already, now, also, certainly, definitely, going to, be, "
    "happy to, glad to, go ahead and, help you, assist you in"
)
_COMPLETION_PHRASES = build_alternation(
    r"(?:has been|have been|is now|is being|will be) \w+(?:ed|sent), "
    "(?:is|are|be) (?:booked|confirmed|reserved|ready), coming (?:right )?up, on (?:its|the|their) way, "
    "here(?:'s| is| are) your, here you (?:go|are), all set, right away, consider it done, "
    r"enjoy your (?:coffee|drink|meal), i can (?:\w+ )?(?:help|assist)(?: you)? with that, "
    # The local LLM cannot use a visitor's credentials, so a request for them also implies an action.
    r"(?:your|the) (?:account number|card number|password|pin)\b.*(?=\?)"
)
ACTION_CLAIM = (
    rf"\b((i|we)('(ll|ve|m|re|d))?( {_AUXILIARIES})*|let me) ({_ACTION_VERB_STEMS})"
    rf"|{_COMPLETION_PHRASES}|^(all )?done\b"
)
_REQUEST_PREFIXES = build_alternation(
    "please, (?<!what )(?<!where )(?<!when )(?<!how )(?:can|could|would|will) you, "
    "(?:i'd|i would) like(?: you)? to, i (?:want|need)(?: you)? to"
)
_TASK_VERBS = build_alternation(
    "book, buy, call, cancel, change, check my, email, extend, order, pay, print, put, refund, renew, "
    "replace, reserve, reset, schedule, send, set, sign me, transfer, turn, unlock"
)
ACTION_REQUEST = rf"(^|[.,!?] |{_REQUEST_PREFIXES} ){_TASK_VERBS}"
ORDER_PHRASES = build_alternation(
    "(?<!where )(?<!when )(?<!how )(?:can|could|may) (?:i|we) (?:have|get), (?:i|we)'ll (?:have|take), "
    "(?:bring|brew|get|give|make) (?:me|us), (?:i'd like|i would like|i want)(?! to)"
)
# Things that a spoken reply can supply, so that asking for one is not an order.
VERBAL_ITEMS = build_alternation(
    r"advice, answers?, examples?, facts?, help, hints?, ideas?, info\w*, jokes?, laugh, names?, poem, "
    r"reasons?, recipe, recommend\w*, riddle, story, suggest\w*, summary, tips?, words?"
)
APOLOGY_TOKENS = (" sorry", " afraid", "Sorry", " apologize", " apologise", "Unfortunately", " AI")

# Consent and routing (dialogue/consent.py and dialogue/intent_router.py)

AFFIRMATIVES = build_alternation(
    "yes, yeah, yep, yup, sure, certainly, absolutely, definitely, of course, affirmative, correct, perfect, exactly, "
    "go ahead(?: and)?(?: with)?, go for it, (?:please )?do (?:it|that|so|this), please do, proceed, carry on, "
    "(?:i )?(?:allow|approve|confirm|agree), allowed, approved, confirmed, (?:permission )?granted, "
    "you (?:may|can), (?:that's|that is|it's|it is) (?:fine|okay|ok|right|correct|perfect), "
    "(?:that's|that is) (?:exactly )?what i want, sounds good, "
    "no problem, be my guest, you(?:'ve got| have) (?:my )?(?:permission|approval|blessing)"
)
# Phrases that extend a grant to later requests.
ALWAYS_PHRASES = build_alternation(
    "(?:all )?(?:the |any )?(?:others|rest(?! of)|(?:later|future|other|next) (?:ones|requests|steps)), "
    "always, every time, from now on, "
    "(?:to )?(?:all|everything)(?: of)?(?: them| these| those)?, "
    "(?:anything|whatever|everything) else(?: that)?(?: comes up| you need| it needs)?, "
    "for (?:the rest of )?(?:the|this|our) (?:whole )?(?:session|conversation|chat), "
    "(?:don't|do not|stop|quit|never|no more|(?:there's )?no need to|"
    "you don't (?:need|have) to|you needn't|without) "
    "(?:keep )?(?:ask|asking|check|checking)(?: with)?(?: me)?(?: again| any ?more| each time| in (?:the )?future)?"
)
# The only such phrases that can precede the affirmative.
ALWAYS_PREFIXES = ("always ", "from now on ")
# Idioms in which "all" does not extend a grant, as (pattern, replacement).
ALL_IDIOMS = ((r"\bby all means\b", "yes"), (" at all", ""))
CONTINUATION_WORDS = ("but", "and", "only")
CONSENT_FILLERS = build_alternation(
    "okay, ok, alright, all right, fine, please, thanks, thank you, it, that, this, and, oh, then, now, just, "
    "only, but, for, once, one, time, i do, it is, go on, thing, run, make, the change, um, uh, er, "
    "too, as well, to, with, i trust you, (?:assume|take it|treat it) (?:it's |as )?an?, here, today, good, great, "
    "lovely, very much, so much"
)
NEGATIVE_PREFIX = "((oh|uh|um|well|actually|please|sorry) )*"
NEGATIVES = build_alternation(
    "no, nope, nah, never, deny, denied, negative, (?:i )?(?:don't|do not), "
    "(?:i'd rather |better |absolutely |certainly |definitely )?not"
)
REVOCATIONS = build_alternation("ask me (?:first|before|each time|every time), always ask, stop allowing")
# Phrases that agree although they contain one of HEDGES.
AFFIRMATIVE_NEGATIONS = build_alternation(
    "(?:i )?(?:don't|do not) mind, no (?:problem|worries|objections?), why not, (?:but )?ask me again next time"
)
HEDGES = build_alternation(
    r"no, nope, nah, not, never, \w+n't, cannot, but, if, unless, until, once (?:i|you|we|it|the)\S*, as long as, "
    "provided, maybe, perhaps, probably, possibly, guess, suppose, think, reckon, might, would, should, could, "
    "wait, hold, hang, first, before, later, future, tomorrow, except, instead, actually, though, although, "
    "however, without, depends, well, hmm+, mean, cancel, stop, leave, forget, yeah right, whatever$, "
    r"denied, deny, refuse, decline, check, ask, also, kidding, joking, wish, rather, make it, change it, \d+"
)
APPROVALS = build_alternation(
    r"allow\w*, approv\w+, permission, green light, go right ahead, authori[sz]e\w*"
)
SESSION_SCOPE_WORDS = build_alternation(
    "all(?! right| good), always, every, everything, anything, rest, others, future, "
    "from (?:now|here), blanket, asking, again"
)
SINGLE_SCOPE_WORDS = build_alternation("once, only, just this, next time")
CANCEL_WORD = "cancel"

# Vision (dialogue/vision_intent.py)

_THIS = "(?:this|that|these|those)"
_END = r"(?: now| here| right now)?(?=\W*$)"
VISION_QUERY = build_alternation(
    r"(?:what|which|how many)[\w ]{0,30} (?:am i|(?:is|are) (?:he|she|they|we)) (?:holding|wearing|showing), "
    f"what (?:else )?(?:do|can) you see{_END}, can you see (?:me|{_THIS}|what){_END}, how do i look{_END}, "
    r"(?:what|who)[\w' ]{0,20} (?:in my hands?|behind me|in front of (?:you|the camera)), how many fingers, "
    f"(?:what|who)(?:'s| is| are) {_THIS}(?: thing| called| one)?{_END}, what does {_THIS}(?: \\w+)? say, "
    f"what (?:colou?r|animal|kind of \\w+) (?:is|are) (?:{_THIS}|my)(?: \\w+)?{_END}, "
    f"in (?:the|{_THIS}) (?:picture|photo|photograph|image){_END}, describe (?:{_THIS}|what you see){_END}"
)
QUESTION_OPENING = "(^|[.,!] )" + build_alternation(
    "what, which, who, where, how many, how much, is, are, does, am, describe, count, read"
)
SECOND_PERSON = build_alternation("you, your")
FIRST_PERSON = build_alternation("am i, do i, my, me")
FIRST_TO_SECOND_PERSON = {
    "I am": "You are",
    "I'm": "You're",
    "I have": "You have",
    "I look": "You look",
    "My": "Your",
    "my": "your",
}

# Clause splitting (text/clause_splitter.py)

CLAUSE_CONJUNCTIONS = "and|but|or|so|because|which|while|although|though|unless|whereas|whenever"
# Common first words of a sentence. They are matched case-sensitively.
SENTENCE_OPENERS = (
    "A|An|And|But|Do|He|How|I|If|Is|It|Just|Our|Please|She|So|Take|That|The|There|They|This|We|What|Would"
    "|You|Your"
)
