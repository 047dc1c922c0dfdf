"""Which of a tool's options are stored with a call at its admission."""

import json
from typing import Any

from toolfleet_contracts.text import digest
from toolfleet_workers.lifecycle.call_fields import Policy
from toolfleet_workers.tools import defaults
from toolfleet_workers.tools.context import Context
from toolfleet_workers.tools.registry import Registry
from toolfleet_workers.tools.rules import as_cost
from toolfleet_workers.tools.signatures import Arguments
from toolfleet_workers.tools.tool import Tool


def of_call(registry: Registry, tool: Tool[..., Any], ctx: Context, loaded: Arguments) -> Policy:
    fleet, options, actor = registry.name, tool.options, ctx.actor
    policy: Policy = {"retries": options.retries}
    if tool.resource:
        policy["resource"] = digest(fleet, actor.tenant, tool.resource.render(ctx, loaded.values, loaded.args))
    if options.limits and (narrow := [limit for limit in options.limits if limit.narrow]):
        policy["scopes"] = {limit.name: limit.scope_of_call(actor, loaded.values, ctx.conversation) for limit in narrow}
        if secret := [each.name for each in narrow if any(tool.secrets.intersection(t.fields) for t in each.templates)]:
            policy["secret_scopes"] = secret
    for limit in options.limits:
        if limit.cost:
            cost = as_cost(limit.cost.function(*limit.cost.given(ctx, loaded.args)), limit.name)
            policy.setdefault("costs", {})[limit.name] = float(cost)
    if options.repeatable:
        policy["repeatable"] = True
    if tool.key:
        policy["key_ttl"] = options.key_ttl
    if "read_back" in tool.hooks:
        policy["read_back"] = True
        if options.lands_within is not None:
            policy["lands_within"] = options.lands_within
    if tool.has_receipts:
        policy["receipt"] = True
    if tool.bulk:
        policy["bulk"] = True
    for reader in registry.catalog.readers:
        if reader.visible_to(actor):
            policy["reader"] = reader.spec.name
    return policy


def for_cache(fleet: str, tool: Tool[..., Any], ctx: Context, loaded: Arguments) -> Policy:
    """Calls are identical if all that a handler can see of them is, but for their conversation."""
    actor, asked = ctx.actor, defaults.digest_of(tool.signature, loaded)
    seen = (asked, json.dumps(ctx.metadata, sort_keys=True), actor.tenant, actor.id, *sorted(actor.roles))
    return {"cache": tool.options.cache or 0, "cache_key": digest(fleet, tool.name, *seen)}
