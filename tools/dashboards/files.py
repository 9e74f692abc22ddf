"""The dashboards as Grafana imports them."""

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.fleet import fleet
from dashboards.node import node
from dashboards.owner import owner
from dashboards.repairs import repairs
from dashboards.usage import usage


def files() -> dict[str, str]:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {
        f"{make.__name__}.json": encoder.encode(make().build()) + "\n"
        for make in (fleet, node, owner, repairs, usage)
    }
