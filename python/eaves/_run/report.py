"""The text that `eaves run` ends with."""

from collections.abc import Sequence

from eaves._run.tally import LIFETIME, SECONDS, Key

# Under a host's name: that it was imported, and the prefix of a line that has no number.
IMPORTED, REMARK = "imported", "remark "
_LITTLE = 0.1


def text(tallies: Sequence[dict[Key, float]], seconds: float) -> str:
    totals: dict[str, dict[str, float]] = {}
    for tally in tallies:
        for (host, what), number in tally.items():
            totals.setdefault(host, {})[what] = totals.get(host, {}).get(what, 0) + number
    totals.pop(LIFETIME[0], None)
    if not totals:
        return "eaves: served nothing, since the program imported none of torch, onnxruntime and llama_cpp\n"
    lines = [f"eaves: {_share(tallies, seconds)}"]
    for host, counts in sorted(totals.items()):
        counts = {what: number for what, number in counts.items() if what not in (IMPORTED, SECONDS)}
        remarks = sorted(what.removeprefix(REMARK) for what in counts if what.startswith(REMARK))
        calls = sorted((-number, what) for what, number in counts.items() if not what.startswith(REMARK))
        lines += [f"  {host}", *(f"    {line}" for remark in remarks for line in remark.splitlines())]
        lines += [f"    {-number:>8.0f}  {what}" for number, what in calls]
        lines += [] if counts else ["    no attention was seen"]
    return "".join("".join(x if x.isprintable() else "?" for x in line) + "\n" for line in lines)


def _share(tallies: Sequence[dict[Key, float]], seconds: float) -> str:
    def attention(tally: dict[Key, float]) -> float:
        return sum(number for key, number in tally.items() if key[1] == SECONDS and key != LIFETIME)

    busy = list(filter(attention, tallies))
    if not busy:
        return f"served no attention in {seconds:.1f} s"
    spent, whole = sum(map(attention, busy)), sum(tally.get(LIFETIME, 0) for tally in busy)
    whole = max(spent, seconds if len(busy) == 1 else whole)
    where = "" if len(busy) == 1 else f" in {len(busy)} processes"
    share = f"the attention that it served took {spent:.2f} s of {whole:.2f} s{where}"
    share += f" ({spent / whole:.0%} of the time)"
    return share + (", so little more is to be gained there" if spent < _LITTLE * whole else "")
