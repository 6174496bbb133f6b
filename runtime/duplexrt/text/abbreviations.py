"""English abbreviations, for the clause splitter and for text normalization."""

from typing import Literal, NamedTuple

# Whether the period after an abbreviation also ends the sentence:
#   title:   never ("Dr. Lee")
#   label:   unless a number follows ("No. 5")
#   suffix:  if the next word is capitalized and is no weekday ("5 p.m. We", but not "5 p.m. Monday")
#   initial: if the next word is a common first word of a sentence ("gate B. It", but not "J. Smith")
AbbreviationType = Literal["title", "label", "suffix", "initial"]

# The context in which normalization expands an abbreviation.
ExpansionRule = Literal["always", "with_period", "before_number", "unit", "weekday", "month", "never"]


class Abbreviation(NamedTuple):
    type: AbbreviationType
    rule: ExpansionRule
    expansion: str
    ignore_case: bool  # applies to the clause splitter only


def parse_table(text: str) -> dict[str, str]:
    """Parse entries of the form `key=value, key=value`."""
    return dict(entry.split("=") for entry in text.split(", "))


def _define_group(
    type_: AbbreviationType, rule: ExpansionRule, entries: str, ignore_case: bool = False
) -> dict[str, Abbreviation]:
    return {
        spelling: Abbreviation(type_, rule, expansion, ignore_case)
        for spelling, expansion in parse_table(entries).items()
    }


# The keys are spellings without the final period. A unit with an irregular plural has `singular/plural`.
ABBREVIATIONS = {
    **_define_group(
        "title",
        "always",
        "Mr=Mister, Mrs=Missus, Ms=Miz, Dr=Doctor, Prof=Professor, Capt=Captain, Sgt=Sergeant, "
        "Lt=Lieutenant, Mt=Mount",
    ),
    **_define_group("title", "with_period", "Rev=Reverend, Gov=Governor, Sen=Senator, Drs=Doctors, Mx=Mix"),
    **_define_group(
        "title",
        "always",
        "e.g=for example, E.g=For example, i.e=that is, vs=versus, cf=compare, approx=approximately, "
        "Approx=Approximately",
        ignore_case=True,
    ),
    **_define_group(
        "label",
        "before_number",
        "no=number, nos=numbers, fig=figure, vol=volume, ext=extension, rm=room, apt=apartment",
        ignore_case=True,
    ),
    **_define_group("label", "never", "tel=", ignore_case=True),
    **_define_group(
        "suffix",
        "always",
        "Jr=Junior, Sr=Senior, Ave=Avenue, Rd=Road, Blvd=Boulevard, Inc=Incorporated, Ltd=Limited, "
        "Corp=Corporation, Dept=Department, etc=et cetera, sq=square",
        ignore_case=True,
    ),
    **_define_group("suffix", "always", "Ph.D=PhD"),
    **_define_group("suffix", "with_period", "Co=Company"),
    **_define_group(
        "suffix",
        "unit",
        "min=minute, mins=minute, hr=hour, hrs=hour, oz=ounce, lb=pound, lbs=pound, ft=foot/feet, "
        "tsp=teaspoon, tbsp=tablespoon",
        ignore_case=True,
    ),
    **_define_group("suffix", "never", "a.m=, p.m=", ignore_case=True),  # the time rules expand these
    **_define_group(
        "suffix",
        "weekday",
        "Mon=Monday, Tue=Tuesday, Tues=Tuesday, Wed=Wednesday, Thu=Thursday, Thurs=Thursday, Fri=Friday, "
        "Sat=Saturday, Sun=Sunday",
    ),
    **_define_group(
        "suffix",
        "month",
        "Jan=January, Feb=February, Mar=March, Apr=April, Jun=June, Jul=July, Aug=August, Sep=September, "
        "Sept=September, Oct=October, Nov=November, Dec=December",
    ),
    **_define_group("initial", "always", "St=Street"),
}


def get_expansions(rule: ExpansionRule) -> dict[str, str]:
    """Return the expansion of each abbreviation that has `rule`, by spelling."""
    return {spelling: entry.expansion for spelling, entry in ABBREVIATIONS.items() if entry.rule == rule}
