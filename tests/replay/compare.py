"""Compares what the working tree's compiler generates with what another commit's does.

    python tests/replay/compare.py [--base COMMIT] [--share N] [-k EXPRESSION]

Both trees run their own tests under their own `recorder.py`. A record lists, for each test, the
text of every plan, kernel and export, and the key under which it is cached. Keys may be spelt
differently in the two trees, but must join the same kernels. A commit's record is kept in .replay/.
"""

import argparse
import collections
import difflib
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STORE = Path(os.environ.get("REPLAY_STORE", ROOT / ".replay"))
MOST_SHOWN, MOST_LINES = 10, 40


def git(*args):
    return subprocess.run(["git", *args], cwd=ROOT, check=True, capture_output=True).stdout


def record(tree, folder, options):
    """Runs the tests of `tree`. Whether they pass is not the question here."""
    shutil.rmtree(folder, ignore_errors=True)
    for each in (folder / "sources", STORE / "texts", STORE / "objects"):
        each.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "pytest", "-p", "recorder", "-p", "no:cacheprovider", "-q"]
    command += ["-n", "auto", "--dist", "loadfile", "--tb=line", "-k", options.k]
    with tempfile.TemporaryDirectory() as cache, (folder / "log").open("w") as log:
        environment = {
            "PYTHONPATH": os.pathsep.join(str(tree / each) for each in ("src", "tests/replay")),
            "PYTHONHASHSEED": "0",
            "TILEWISE_CACHE": cache,
            "TILEWISE_TEST_DEVICES": "cpu",
            "REPLAY_STORE": str(STORE),
            "REPLAY_RECORD": str(folder),
            "REPLAY_SHARE": str(options.share),
        }
        run = subprocess.run(command, cwd=tree, env=os.environ | environment, stdout=log)
    print((folder / "log").read_text().splitlines()[-1], f"({folder / 'log'})")
    if run.returncode > 1:
        sys.exit(f"the tests did not run; see {folder / 'log'}")
    (folder / "complete").touch()


def record_commit(commit, folder, options):
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(["tar", "-x", "-C", tree], input=git("archive", commit), check=True)
        record(Path(tree), folder, options)


def read(folder):
    return dict(json.loads(path.read_text()) for path in folder.glob("*.json"))


def lines_of(digest):
    text = zlib.decompress((STORE / "texts" / digest).read_bytes()).decode() if digest else ""
    return text.splitlines()


def changed_texts(old, new):
    """For each text that only one side has: its test and label, and both sides' digests."""
    for test in sorted(old.keys() & new.keys()):
        before, after = ({(label, text) for label, text, _ in side[test]} for side in (old, new))
        for label in sorted({label for label, _ in before ^ after}):
            gone, come = (
                sorted(text for own, text in side if own == label)
                for side in (before - after, after - before)
            )
            for pair in itertools.zip_longest(gone, come):
                yield f"{test}: {label}", *pair


def changed_keys(old, new):
    """The places that share a cache key with other places on one side than on the other."""
    common = set.intersection(
        *({(test, *entry[:2]) for test in side for entry in side[test]} for side in (old, new))
    )

    def sharers(side):
        places = collections.defaultdict(set)
        for test, entries in side.items():
            for label, text, key in entries:
                if key and (test, label, text) in common:
                    places[key].add(f"{test}: {label} ({text[:8]})")
        return set(map(frozenset, places.values()))

    return sorted({min(places) for places in sharers(old) ^ sharers(new)})


def report(old, new):
    """Prints the differences, and returns how many there are."""
    tunes = {test for side in (old, new) for test in side if not side[test]}
    old, new = ({test: side[test] for test in side.keys() - tunes} for side in (old, new))
    texts, keys = list(changed_texts(old, new)), changed_keys(old, new)
    lost = sorted(old.keys() - new.keys())
    for place, before, after in texts[:MOST_SHOWN]:
        diff = difflib.unified_diff(lines_of(before), lines_of(after), place, place, lineterm="")
        print(*itertools.islice(diff, MOST_LINES), sep="\n")
    for heading, places in [
        ("Text differs", sorted({place for place, _, _ in texts})),
        ("Key joins other kernels", keys),
        ("Plans nothing now", lost),
    ]:
        for place in places[: 4 * MOST_SHOWN]:
            print(f"{heading}: {place}")
    compared = {text for test in old.keys() & new.keys() for _, text, _ in new[test]}
    print(
        f"{len(compared):,} texts from {len(old.keys() & new.keys()):,} tests: {len(texts)} texts "
        f"and {len(keys)} keys differ; {len(lost)} tests are lost, "
        f"{len(new.keys() - old.keys())} are new."
    )
    return len(texts) + len(keys) + len(lost)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--base", default="HEAD", help="the commit to compare with")
    parser.add_argument(
        "--share", type=int, default=1, help="try each call on one in N of the other targets"
    )
    parser.add_argument("-k", default="", help="which tests to run, as pytest takes it")
    options = parser.parse_args()
    commit = git("rev-parse", "--verify", f"{options.base}^{{commit}}").decode().strip()
    whole, part = (
        STORE / f"{commit[:12]}-{hashlib.sha256(f'{options.share} {k}'.encode()).hexdigest()[:8]}"
        for k in ("", options.k)
    )
    base, own = whole if (whole / "complete").exists() else part, STORE / f"tree-{ROOT.name}"
    if not (base / "complete").exists():
        record_commit(commit, base, options)
    record(ROOT, own, options)
    old, new = read(base), read(own)
    if base != part:
        old = {test: old[test] for test in old.keys() & new.keys()}
    return bool(report(old, new))


if __name__ == "__main__":
    sys.exit(main())
