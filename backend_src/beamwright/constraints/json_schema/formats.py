"""The formats of strings, as patterns. One that is not listed here is an annotation."""

import math

from beamwright.constraints.json_schema.case import Case
from beamwright.constraints.json_schema.document import Schema

_HEX = "[0-9a-fA-F]"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_DOMAIN = r"([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_POINTER = "(/([^/~]|~[01])*)*"
_PERCENT = f"%{_HEX}{{2}}"
_VARIABLE = rf"([a-zA-Z0-9_]|{_PERCENT})(\.?([a-zA-Z0-9_]|{_PERCENT}))*(:[1-9][0-9]{{0,3}}|\*)?"
_BASE64 = "[A-Za-z0-9+/]"
_BEYOND_ASCII = r"\u00a0-\ud7ff\uf900-\ufdcf"


def _ipv6() -> str:
    forms = [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        left = f"({_GROUP}:){{{before}}}:" if before else "::"
        forms.append(left)
        if before < 7:
            forms.append(f"{left}({_GROUP}:){{0,{6 - before}}}{_GROUP}")
        if before < 6:
            forms.append(f"{left}({_GROUP}:){{0,{5 - before}}}{_IPV4}")
    return "|".join(forms)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _uri(may_be_relative: bool, letters: str = "") -> str:
    """The pattern of a URI, after RFC 3986."""

    def one(more: str) -> str:
        return f"([a-zA-Z0-9{letters}._~!$&'()*+,;={more}-]|{_PERCENT})"

    host = rf"({one(':')}*@)?(\[({_ipv6()})\]|{one('')}*)(:[0-9]*)?"
    segments = f"(/{one(':@')}*)*"
    rooted = f"//{host}{segments}|/({one(':@')}+{segments})?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{one(':@')}+{segments})?"
    if may_be_relative:
        start = f"({start}|{rooted}|{one('@')}+{segments})?"
    return rf"{start}(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    **dict.fromkeys(("email", "idn-email"), rf"{_ATOM}(\.{_ATOM})*@{_DOMAIN}"),
    **dict.fromkeys(("hostname", "idn-hostname"), rf"{_LABEL}(\.{_LABEL})*"),
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(False),
    "uri-reference": _uri(True),
    "iri": _uri(False, _BEYOND_ASCII),
    "iri-reference": _uri(True, _BEYOND_ASCII),
    "uri-template": (
        rf"([!#$&(-;=?-\[\]_a-z~]|{_PERCENT}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
    ),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    **dict.fromkeys(("byte", "base64"), f"({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)?"),
}
_LONGEST = {"hostname": 253, "idn-hostname": 253}
_HTTP_URL = {"format": "uri", "minLength": 1, "maxLength": 2083}
"""How Pydantic writes HttpUrl, which takes no other kind of URI."""
_WEB_ADDRESS = (
    r"^https?://(([a-z0-9]+[.-])*[a-z0-9]+\.[a-z]{2,}|localhost)(:[1-9][0-9]{0,3})?([/?#].*)?$"
)


def format_of(schema: Schema) -> Case:
    if schema.get("format") == "regex":
        raise ValueError("format 'regex' is not supported")
    names = [schema.get("format", ""), "base64" * (schema.get("contentEncoding") == "base64")]
    patterns = [f"^({_PATTERNS[name]})$" for name in names if name in _PATTERNS]
    if all(schema.get(keyword) == value for keyword, value in _HTTP_URL.items()):
        patterns.append(_WEB_ADDRESS)
    return Case(patterns=tuple(patterns), most=_LONGEST.get(names[0], math.inf))
