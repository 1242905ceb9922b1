"""Finds secrets by where they stand: after a name, in a URL or a header, or by their own shape."""

import re
import shlex

from harness.masking.names import is_secret, looks_random

PLACEHOLDER = re.compile(r"%masked-([A-Z0-9_]+)%")

# Each pattern's first group is the secret. Some have a prefix that their issuer has published.
_SHAPES = [
    (name, re.compile(rf"(?<![A-Za-z0-9]){pattern}"))
    for name, pattern in {
        "HF_TOKEN": r"((?:hf|api_org)_[A-Za-z0-9]{30,})",
        "GITHUB_TOKEN": r"(gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})",
        "GITLAB_TOKEN": r"(glpat-[\w-]{20,})",
        "AWS_ACCESS_KEY_ID": r"((?:AKIA|ASIA)[A-Z0-9]{16})\b",
        "GOOGLE_API_KEY": r"(AIza[\w-]{35})",
        "API_KEY": r"(sk-(?:(?:proj|ant|svcacct)-[\w-]{20,}|[A-Za-z0-9]{32,}))",
        "SLACK_TOKEN": r"(xox[abeprs]-[\w-]{10,})",
        "SLACK_WEBHOOK": r"hooks\.slack\.com/services/([\w/]{20,})",
        "PYPI_TOKEN": r"(pypi-AgE[\w-]{30,})",
        "WANDB_API_KEY": r"(?:wandb login [^\n;|&]{,200}?(?=(?:local-)?[0-9a-f]{40})|(?=wandb_v1_))"
        r"([\w-]{30,})",
        "JWT": r"(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)",
        "PRIVATE_KEY": r"(-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z))",
        "CURL_PASSWORD": r"""curl [^\n;|]{,500}?(?<= )(?:-u|--user) ['"]*[^\s:]+:([^\s'"]+)""",
    }.items()
]
_AUTHORIZATION = re.compile(
    r"""(?ix) (?: authorization [\\'"]* [ ]?[:=][ ]? [\\'"]* (?: [a-z]{3,10} [ ] | (?=[\w+/-]{12}) )
                | \b bearer [ ] (?=[\w.~+/-]{16}) )
        ( [\w.~+/=-]{6,} )"""
)
# A password may hold a slash, unless it begins as a port does.
_USERINFO = re.compile(
    r"""://(?:(?P<user>[^\s/:'"]*):)?(?P<secret>[^\s/'"?#]+|(?<=:)(?!\d*/)[^\s'"@]{1,200})@"""
)
_QUERY = re.compile(r"""(://[^\s?'"]{,2000}\?)([^\s'"#<>)\\]+)""")
_SIGNATURE = re.compile(r"(?i)(?:x-\w+-)?(?:signature|sig|security-token|credential)=(.+)")
# These change each time that a URL is signed, so they go with the signature.
_SIGNING = re.compile(
    r"(?i)(?:x-(?:amz|goog)-[\w-]+|\w*accessid|\w*accesskeyid|expires|policy|key-pair-id|s[et]|sk\w+)="
)

# A quote as it is written inside one or two more pairs of quotes, escaped, or plain.
_NESTED_QUOTE = "'\"'\"'"
_QUOTE = "|".join([_NESTED_QUOTE.replace("'", _NESTED_QUOTE), _NESTED_QUOTE, r"'\\''|\\*['\"]"])
_NAME = re.compile(
    rf"""(?<![\w.-])
    (?=[\w.-]*?(?i:token|key|secret|pass|credential|pat|pwd|auth|api))
    (?P<name>[\w.-]+)
    (?: # NAME=v, --flag=v, a.b=v, ${{NAME:-v}}
        (?P<equals>:?=|:-)(?!=)
      | # JSON, YAML, TOML, a dict, Megatron's list of arguments
        (?P<colon>(?:{_QUOTE})?(?::[ \t]+|:(?={_QUOTE})|[ ](?:=|\.{{3,}})[ ]))
      | # --flag v, ['--flag', 'v']
        (?P<space>(?:(?:{_QUOTE}),)?[ \t]+(?:\\\n[ \t]*)?)(?![-\s])
    )""",
    re.VERBOSE,
)
# A line that was cut has no closing quote.
_QUOTED = re.compile(
    rf"""(?m)(?P<quote>{_QUOTE})(?!\s)(?P<value>(?:{_NESTED_QUOTE}|\\.|.)*?)"""
    r"""(?:(?P=quote)(?!"'"')|$)"""
)
_UNQUOTED = re.compile(r"""(?:(?!,[\w.]+[=:])(?:\\[^'"n\n]|[^\s'"\\;&|<>()`]))*(?<![,\]}])""")
_REST_OF_QUOTED_WORD = re.compile(rf"((?:{_NESTED_QUOTE}|[^'\n])+)'(?!\S)")
_END_OF_ENTRY = re.compile(r"""(?m)[ \t\r]*(?:$|[,}'"#])""")
_END_OF_WORD = re.compile(r"""[\s'"]|$""")


def placeholder(name: str) -> str:
    variable = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
    return f"%masked-{variable}%"


def mask_by_place(text: str) -> tuple[str, dict[str, str]]:
    """The masked text, and the name of each secret that it held."""
    found = _Found()
    text = _QUERY.sub(found.mask_query, text)
    text = found.mask_named(text)
    text = _USERINFO.sub(found.mask_userinfo, text)
    for name, pattern in [("AUTHORIZATION", _AUTHORIZATION), *_SHAPES]:
        text = found.mask_first_group(pattern, name, text)
    return text, found.names


class _Found:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}

    def _mask(self, name: str, secret: str) -> str:
        if PLACEHOLDER.fullmatch(secret) or re.fullmatch(r"\$\{?[A-Z_][A-Z0-9_]*\}?", secret):
            return secret
        self.names.setdefault(secret, name)
        return placeholder(name)

    def mask_first_group(self, pattern: re.Pattern[str], name: str, text: str) -> str:
        return pattern.sub(lambda m: m[0].removesuffix(m[1]) + self._mask(name, m[1]), text)

    def mask_userinfo(self, match: re.Match[str]) -> str:
        """A user without a password is masked only if it is itself a token, unlike git@."""
        if match["user"] is not None:
            return f"://{match['user']}:{self._mask('URL_PASSWORD', match['secret'])}@"
        if looks_random(match["secret"]):
            return f"://{self._mask('URL_TOKEN', match['secret'])}@"
        return match[0]

    def mask_query(self, match: re.Match[str]) -> str:
        """Keeps the parameters that say what is fetched, since they tell two tests apart."""
        parameters = match[2].split("&")
        is_signed = any(map(_SIGNATURE.match, parameters))
        kept = []
        for parameter in parameters:
            name, _, value = parameter.partition("=")
            if signature := _SIGNATURE.match(parameter):
                self._mask("URL_SIGNATURE", signature[1])
            elif name == "key" and looks_random(value):
                kept.append(f"key={self._mask('URL_KEY', value)}")
            elif not (is_signed and _SIGNING.match(parameter)):
                kept.append(parameter)
        if is_signed:
            kept.append(placeholder("URL_SIGNATURE"))
        return match[1] + "&".join(kept)

    def mask_named(self, text: str) -> str:
        pieces: list[str] = []
        done = 0
        for named in _NAME.finditer(text):
            if named.start() <= done and pieces:
                continue  # it is part of the secret before
            if named["space"] and not named["name"].startswith("-"):
                continue
            if change := self._quoted_word(named) or self._quoted(named) or self._unquoted(named):
                start, end, replacement = change
                pieces += [text[done:start], replacement]
                done = end
        return "".join([*pieces, text[done:]])

    # Each of the three gives the start and end of what is to be replaced, and its replacement.
    # Quotes that only the secret needed go with it, or the id would depend on its characters.

    def _quoted_word(self, named: re.Match[str]) -> tuple[int, int, str] | None:
        """As in '--password=a&b', which is how a list of arguments is joined."""
        text, name, start = named.string, named["name"], named.start() - 1
        if not named["equals"] or text[max(start - 1, 0) : start + 1].lstrip() != "'":
            return None
        if not (rest := _REST_OF_QUOTED_WORD.match(text, named.end())):
            return None
        value = rest[1].replace(_NESTED_QUOTE, "'")
        # The quotes may as well hold a whole command line, of which only a word is the secret.
        first, _, more = value.partition(" ")
        is_whole_secret = looks_random(first) or PLACEHOLDER.fullmatch(first)
        is_a_line = more and (is_whole_secret or name.isupper() or re.search(" -|=", value))
        if is_a_line or shlex.quote(value) == value or not is_secret(name, value):
            return None
        return start, rest.end(), f"{name}={self._mask(name, value)}"

    def _quoted(self, named: re.Match[str]) -> tuple[int, int, str] | None:
        text, name = named.string, named["name"]
        if not (quoted := _QUOTED.match(text, named.end())):
            return None
        value = quoted["value"].replace(_NESTED_QUOTE, "'")
        is_in_a_list = "," in (named["space"] or "")
        if not is_secret(name, value) or (is_in_a_list and value.startswith("-")):
            return None
        is_shell_word = not (named["colon"] or is_in_a_list) and _END_OF_WORD.match(
            text, quoted.end()
        )
        start, end = quoted.span() if is_shell_word else quoted.span("value")
        return start, end, self._mask(name, value)

    def _unquoted(self, named: re.Match[str]) -> tuple[int, int, str] | None:
        text, name = named.string, named["name"]
        unquoted = _UNQUOTED.match(text, named.end())
        if not unquoted or not is_secret(name, value := unquoted[0]):
            return None
        # A traceback quotes source, such as api_key=args.api_key or password=read(file).
        is_code = value.rpartition(".")[2] == name or re.match(
            r"[a-z_][\w.]*[(\[]", text[unquoted.start() : unquoted.end() + 1]
        )
        is_prose = named["colon"] and not _END_OF_ENTRY.match(text, unquoted.end())
        if is_code or (is_prose and not looks_random(value)):
            return None
        return unquoted.start(), unquoted.end(), self._mask(name, value)
