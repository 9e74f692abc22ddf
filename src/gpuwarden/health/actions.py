"""The operator's changes to the action of an issue: --xid-actions and --issue-actions."""

import re
from collections.abc import Collection, Mapping
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from gpuwarden.base.errors import InputError, did_you_mean
from gpuwarden.base.text import quoted
from gpuwarden.model.health import Action, Fault
from gpuwarden.model.xids import XidRule, parse_action, rule_for

_XID_REASON = re.compile(r"xid_([1-9][0-9]{0,2})")


def parse_issue_actions(text: str, reasons: Collection[str]) -> dict[str, Action]:
    """Parse a text such as "power_brake=reboot,xid_13=inspect". Raises InputError."""
    actions = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, has_action, action = item.partition("=")
        reason = name.strip().lower().replace("-", "_")
        if not has_action:
            raise InputError(f"{quoted(item)} is not a rule; write REASON=ACTION, as hung=inspect")
        if reason not in reasons and not _XID_REASON.fullmatch(reason):
            raise InputError(
                f"{quoted(reason)} is not the reason of an issue{did_you_mean(reason, reasons)}; "
                f"use xid_CODE or one of {', '.join(sorted(reasons))}"
            )
        actions[reason] = parse_action(action)
    return actions


class Overrides(Struct, frozen=True):
    """The actions that replace the built-in ones."""

    xids: dict[int, XidRule] = {}
    issues: Mapping[str, Action] = {}

    @classmethod
    def join(cls, xids: Mapping[int, XidRule], issues: Mapping[str, Action]) -> Self:
        """Combine the two options. Where both name an XID, --issue-actions gives its action."""
        rules = dict(xids)
        for reason, action in issues.items():
            if found := _XID_REASON.fullmatch(reason):
                rules[int(found[1])] = XidRule(action, rule_for(int(found[1]), xids).meaning)
        return cls(rules, issues)

    def xid_rule(self, code: int, logged: Action | None = None) -> XidRule:
        """Look up an XID. What its line in the kernel log says outranks only the built-in table."""
        rule = rule_for(code, self.xids)
        return rule if logged is None or code in self.xids else XidRule(logged, rule.meaning)

    def applied_to(self, fault: Fault) -> Fault:
        action = self.issues.get(fault.reason, fault.action)
        # The fault's own remedy describes its own action.
        return fault if action is fault.action else replace(fault, action=action, remedy="")
