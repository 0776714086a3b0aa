"""What became of a model's attention."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    served: int = 0
    # The names of the nodes that stay with ONNX Runtime, by the reason.
    left: dict[str, list[str]] = field(default_factory=dict)
    # Why the whole model does, if so.
    whole: str = ""

    def text(self) -> str:
        if self.whole:
            return f"the model stays with ONNX Runtime, because {self.whole}"
        total = self.served + sum(map(len, self.left.values()))
        if not total:
            return "no attention was found in the model"
        lines = [f"eaves serves {self.served} of {total} attention nodes"]
        for why, names in self.left.items():
            lines.append(f"{len(names):>8}  left to ONNX Runtime, because {why} (first at {names[0]!r})")
        return "\n".join(lines)
