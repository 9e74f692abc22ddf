"""Recognises names that may be meant as security settings, which must never be ignored."""

import difflib
import re

# These cover TLS and passwords, where the agent listens, and which pod labels it reveals.
_WORD = re.compile(
    r"m?tls|ssl|https|web|ca|auth|users?|(authent|authoriz|cert|passw|secret|secur|credential"
    r"|token|cipher|listen|addr|allow|deny|whitelist)[a-z]*"
)
_WHOLE = ("host", "port", "bind", "key", "keyfile")
_NAMES = (
    *("webconfigfile", "tlsserverconfig", "basicauthusers"),
    *("listen", "address", "systemdsocket", "allow"),
)


def may_be_security_setting(name: str) -> bool:
    """Tell whether a flag or key looks like a security setting, even a mistyped one."""
    words = [each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:100])]
    joined = "".join(words)
    return (
        joined in _WHOLE
        or any(map(_WORD.fullmatch, words))
        or bool(difflib.get_close_matches(joined, _NAMES, n=1, cutoff=0.75))
    )
