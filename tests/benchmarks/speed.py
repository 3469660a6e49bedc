"""Runs the benchmarks, and writes their tables into the docs: `make bench`."""

import argparse
import re

from benchmarks import (
    candidate_features,
    capacity,
    catalogue,
    commands,
    context,
    contributions,
    feed,
    plugins,
    ranking,
    regional_intent,
    service_parity,
    shortlist,
    transport,
)
from support.reference import DOCS

SECTIONS = {
    "ranking": ranking.build_tables,
    "transport": transport.build_tables,
    "commands": commands.build_tables,
    "shortlist": shortlist.build_tables,
    "plugins": plugins.build_tables,
    "costs": capacity.build_cost_tables,
    "scale": capacity.build_scale_tables,
    "soak": capacity.build_soak_tables,
    "context": context.build_tables,
    "candidate_features": candidate_features.build_tables,
    "catalogue": catalogue.build_tables,
    "feed": feed.build_tables,
    "regional_intent": regional_intent.build_tables,
    "service_parity": service_parity.build_tables,
    "contributions": contributions.build_tables,
}


def write_table(name, table):
    """Replace the table that follows `<!-- name -->` in the docs with `table`."""
    for path in (DOCS / "speed.md", DOCS / "capacity.md", DOCS / "results.md"):
        old_text = path.read_text(encoding="utf-8")
        pattern = rf"(<!-- {name} -->\n)(\|.*\n)*"
        new_text = re.sub(pattern, lambda match: f"{match[1]}{table}\n", old_text)
        path.write_text(new_text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    for section in parser.parse_args().only:
        for name, table in SECTIONS[section]().items():
            print(f"<!-- {name} -->", table, sep="\n", flush=True)
            write_table(name, table)
