"""What the commands print."""

import json
import sys
from typing import Any

from tqdm import tqdm

from ..tasks.evaluate import Evaluation
from ..tasks.images import Photo
from ..tasks.predict import Ranking


def printable(text: object) -> str:
    """File and class names must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def complain(message: str) -> None:
    tqdm.write(f"timm-cat: {printable(' '.join(filter(None, message.splitlines())))}", file=sys.stderr)


def prediction_as_json(photo: Photo, ranking: Ranking, first: bool, last: bool) -> str:
    """One line of a list that is printed as it grows."""
    result: Any = {"error": photo.error} if photo.error else {"predictions": ranking}
    return ("[" if first else " ") + json.dumps({"file": photo.path, **result}) + ("]" if last else ",")


def prediction_as_text(photo: Photo, ranking: Ranking) -> str:
    lines = [f"{entry['probability']:8.1%}  {printable(entry['label'])}" for entry in ranking]
    return "\n".join([printable(photo.path), *lines])


def print_evaluation_as_json(result: Evaluation) -> None:
    """The mistakes go out one by one, as there may be very many."""
    unreadable = [{"file": path, "error": error} for path, error in result.unreadable.items()]
    head = {"top1": result.top1, "images": result.images, "classes": result.by_class(), "unreadable": unreadable}
    print(json.dumps(head)[:-1] + ', "mistakes": [', end="")
    for place, (file, actual, predicted, share) in enumerate(result.mistakes):
        row = {"file": file, "label": result.names[actual], "predicted": result.names[predicted], "probability": share}
        print(",\n " if place else "\n ", json.dumps(row), sep="", end="")
    print("]}")


def print_evaluation(result: Evaluation) -> None:
    print("Precision  Recall  Photos  Class")
    for row in result.by_class():
        precision = "-" if row["precision"] is None else f"{row['precision']:.1%}"
        print(f"{precision:>9} {row['recall']:7.1%} {row['images']:7,}  {row['index']} {printable(row['label'])}")
    print(result.summary())
