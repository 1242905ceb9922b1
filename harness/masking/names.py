"""Whether a variable, a flag or a key holds a secret.

The last word of its name decides. In training, "token" and "key" mostly mean something harmless,
so there the word before them counts too. A false mask would give two tests one id.
"""

import re

_ALWAYS = ("password", "passwd", "passphrase", "secret", "apikey", "credential", "credentials")
# These say which secret it is, as in HF_TOKEN_WRITE and AWS_ACCESS_KEY_ID.
_AFTERTHOUGHTS = {"read", "write", "prod", "dev", "value", "id"}
# After one of these, a token or a key is a secret.
_OF_ACCESS = {
    "api", "auth", "oauth", "access", "secret", "private", "bearer", "session", "refresh",
    "security", "account", "license", "client", "app", "bot", "sas", "encryption", "signing",
    "hf", "hub", "huggingface", "wandb", "comet", "neptune", "mlflow", "kaggle", "openai",
    "anthropic", "github", "gh", "gitlab", "slack", "aws", "azure", "s3", "ngc",
}  # fmt: skip
# After one of these, a token is part of a model's vocabulary.
_OF_A_VOCABULARY = {
    "pad", "padding", "eos", "bos", "eod", "eot", "unk", "sep", "cls", "mask", "special",
    "start", "end", "stop", "first", "last", "next", "per", "max", "min", "num", "class",
    "image", "video", "audio", "placeholder", "initializer", "blank", "think",
}  # fmt: skip
# With one of these anywhere in its name, a value that is long and random is a secret.
_HINTS = {"key", "token", "secret", "auth", "api", "apikey", "password"}
_LONG_AND_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20}")
_NO_SECRET = re.compile(
    r"""
      (?i:true|false|none|null|auto)?
    | \$(?:[A-Z_][A-Z0-9_]*|[({].*)?   # the shell or hydra looks it up
    | [~./].*\.[a-z]{2,5}              # the file that holds it
    | \*+
    """,
    re.VERBOSE,
)


def is_secret(name: str, value: str) -> bool:
    """`name` is as it was written, with a flag's dashes."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z][a-z0-9]*|[A-Z0-9]+", name)]
    if words[-2:] == ["token", "id"] or _NO_SECRET.fullmatch(value):
        return False
    is_hinted_at = _HINTS.intersection(words) and "cache" not in words
    if is_hinted_at and looks_random(value) and _LONG_AND_RANDOM.search(value[:200]):
        return True
    while words and (words[-1] in _AFTERTHOUGHTS or words[-1].isdigit()):
        words.pop()
    before, last = ["", "", *words][-2:]

    if last.endswith(_ALWAYS) or (last in ("key", "token") and before in _OF_ACCESS):
        # A switch such as --use-auth-token may be followed by anything.
        return words[0] not in ("use", "no") or looks_random(value)
    if last in ("pat", "pwd", "pass", "auth") and before:
        return name.isupper() and looks_random(value)
    if last.endswith("token") and before not in _OF_A_VOCABULARY:
        is_variable = name.isupper() and not value.startswith(("<", "[")) and not value.isdigit()
        return is_variable or name == "--token" or looks_random(value)
    return False


def looks_random(value: str) -> bool:
    if not re.fullmatch(r"[\w.+/=~-]{8,}", value) or not re.search("[A-Za-z]", value):
        return False
    return bool(re.search(r"\d|[A-Za-z]{20}", value))
