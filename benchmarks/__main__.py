"""Every benchmark starts its own Redis and PostgreSQL. Run them on a machine that is otherwise idle."""

import argparse
from pathlib import Path

from benchmarks import flow, neighbours, openapi, peers, personal_data, recall, scale, search, writes
from benchmarks.bad_tenants import NEIGHBOURS

BENCHMARKS = {
    "peers": lambda: peers.compare(options.rounds, options.systems, options.chart),
    "writes": writes.count,
    "history": lambda: scale.history(options.rounds),
    "tenfold": lambda: scale.tenfold(options.rounds),
    "search": lambda: search.on_history(options.calls, options.rounds),
    "idle": scale.idle,
    "rate": flow.rate,
    "bulk": flow.bulk,
    "fairness": flow.fairness,
    "payments": flow.payments,
    "transactional": flow.transactional,
    "pending": flow.pending,
    "neighbours": lambda: neighbours.beside_each(options.neighbours),
    "far": neighbours.far,
    "encryption": lambda: personal_data.encryption(options.rounds),
    "soak": lambda: personal_data.soak(options.minutes),
    "recall": recall.report,
    "openapi": openapi.mounting,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(BENCHMARKS)}")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--minutes", type=int, default=10, help="for soak")
parser.add_argument("--systems", nargs="+", choices=peers.SYSTEMS, default=list(peers.SYSTEMS), help="for peers")
parser.add_argument("--chart", type=Path, help="where peers draws its chart")
parser.add_argument("--neighbours", nargs="+", choices=NEIGHBOURS, default=list(NEIGHBOURS), help="for neighbours")
parser.add_argument("--calls", type=int, default=scale.HISTORY, help="for search")
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {min(unknown)}")
for name in options.names or BENCHMARKS:
    print(f"\n## {name}", flush=True)
    BENCHMARKS[name]()
