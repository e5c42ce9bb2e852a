"""Writes this worker's share of a made-up data set. Safe to run again."""

import json
import random
from pathlib import Path

SHARDS = 8

Path("data").mkdir(exist_ok=True)
missing = [path for path in (Path(f"data/shard-{n:02d}.json") for n in range(SHARDS)) if not path.exists()]
for path in missing:
    path.write_text(json.dumps(random.Random(path.name).choices(range(32_000), k=512)))
print(f"data: {len(missing)} shards tokenised, {SHARDS - len(missing)} already in place")
