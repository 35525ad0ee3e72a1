"""A model's plan, as the server shows it."""

from collections import Counter
from typing import Any, get_args

from fatsimd import _native
from fatsimd.llm.graph.network import Network, PlanSet
from fatsimd.tuning.settings import BY_REQUEST, Setting, Shape, operation_of, settings_for
from fatsimd.tuning.store import describe


def describe_plan(network: Network, plan: PlanSet) -> dict[str, Any]:
    """The kernels are those that the next batch would get. What did run is in the receipts."""
    info = _native.info()
    sites = Counter(operation.site for operation in network.graph.operations)

    def kernel(site: str, shape: Shape) -> str:
        operation, wish = operation_of(site), settings_for(plan.tuning, shape).get(site, Setting()).isa
        variants = [row for row in info["kernels"] if row["name"] == f"{operation}.{row['isa']}"]
        isas = [row["isa"] for row in variants]  # narrowest first
        allowed = variants[: isas.index(wish) + 1] if wish in isas else variants
        barred = BY_REQUEST.keys() - ({wish} if shape == "tile" else set())
        return str([row["name"] for row in allowed if row["usable"] and row["isa"] not in barred][-1])

    return {
        "threads": network.threads or info["threads"],
        "batch": network.batch,
        "operations": [
            {
                "site": site,
                "count": count,
                "kernels": {shape: kernel(site, shape) for shape in get_args(Shape)},
            }
            for site, count in sites.items()
        ],
        "choices": describe(plan.tuning),
    }
