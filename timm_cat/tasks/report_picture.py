"""An evaluation as a picture: the confusion matrix, and the most confident mistakes."""

from collections import Counter
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from .evaluate import Evaluation
from .images import Preprocessor

MAX_CLASSES = 20
MAX_MISTAKES = 12
_MARGIN, _LABEL, _MATRIX, _THUMBNAIL, _LINE = 20, 170, 620, 150, 18
_RIGHT, _WRONG = (30, 100, 180), (205, 60, 40)
_FONT = ImageFont.load_default(14)
_HEADING = ImageFont.load_default(18)


def _fitted(text: str, width: int) -> str:
    text = " ".join(text.split())[:60]
    while _FONT.getlength(text) > width:
        text = text.removesuffix("...")[:-1] + "..."
    return text


def _name(result: Evaluation, index: int) -> str:
    return f"#{index} {result.names[index]}"  # The number serves where the font lacks a script.


def _shown_classes(result: Evaluation) -> tuple[list[int], int]:
    """Those of the most frequent confusions, and how many there are in all."""
    pairs = sorted(result.confusion, key=lambda pair: (pair[0] == pair[1], -result.confusion[pair], pair))
    ranked = list(dict.fromkeys(index for pair in pairs for index in pair))
    return sorted(ranked[:MAX_CLASSES]), len(ranked)


def _matrix(result: Evaluation) -> Image.Image:
    shown, total = _shown_classes(result)
    other = -1
    columns = shown + [other] * (total > len(shown))
    counts: Counter[tuple[int, int]] = Counter()
    for (actual, predicted), count in result.confusion.items():
        counts[actual, predicted if predicted in shown else other] += count
    cell = min(_MATRIX // len(columns), 110)
    labels = [_fitted("any other" if index == other else _name(result, index), _LABEL - 12) for index in columns]
    reach = round(max(map(_FONT.getlength, labels))) + 12
    top = 2 * _LINE + 14
    panel = Image.new("RGB", (max(reach + cell * len(columns), 400), top + cell * len(shown) + reach), "white")
    draw = ImageDraw.Draw(panel)
    title = "Confusion matrix" if total == len(shown) else f"The {len(shown)} most confused of {total:,} classes"
    draw.text((0, 0), title, "black", _HEADING)
    draw.text((0, _LINE + 6), "Rows: the photo's class. Columns: the prediction.", "grey", _FONT)
    for y, actual in enumerate(shown):
        draw.text((reach - 8, top + (y + 0.5) * cell), labels[y], "black", _FONT, anchor="rm")
        photos = sum(counts[actual, column] for column in columns)
        for x, predicted in enumerate(columns):
            count = counts[actual, predicted]
            strength = (count / max(photos, 1)) ** 0.5  # The root keeps rare confusions visible.
            fill = tuple(round(255 + strength * (full - 255)) for full in (_RIGHT if actual == predicted else _WRONG))
            left, upper = reach + x * cell, top + y * cell
            draw.rectangle((left, upper, left + cell, upper + cell), fill, "#dddddd")
            if count:
                text = f"{count}" if count < 1000 or cell > 50 else f"{count / 1000:.0f}k"
                draw.text(
                    (left + cell / 2, upper + cell / 2), text, "white" if strength > 0.7 else "black", _FONT, "mm"
                )
    for x, label in enumerate(labels):
        strip = Image.new("RGB", (reach - 2, cell), "white")
        ImageDraw.Draw(strip).text((reach - 8, cell / 2), label, "black", _FONT, anchor="rm")
        panel.paste(strip.rotate(90, expand=True), (reach + x * cell, top + cell * len(shown) + 2))
    return panel


def _mistakes(model: Any, result: Evaluation) -> Image.Image:
    shown, read = result.mistakes[:MAX_MISTAKES], Preprocessor(model).read
    across, width, height = 3, _THUMBNAIL + 30, _THUMBNAIL + 2 * _LINE + 12
    panel = Image.new("RGB", (across * width, 30 + -(-len(shown) // across) * height), "white")
    draw = ImageDraw.Draw(panel)
    title = f"The {len(shown)} most confident of {len(result.mistakes):,} mistakes" if shown else "No mistakes"
    draw.text((0, 0), title, "black", _HEADING)
    for place, mistake in enumerate(shown):
        left, top = place % across * width, 30 + place // across * height
        panel.paste(ImageOps.fit(read(mistake.file).convert("RGB"), (_THUMBNAIL, _THUMBNAIL)), (left, top))
        captions = {
            f"Is {_name(result, mistake.actual)}": (0, 0, 0),
            f"{mistake.probability:.0%} for {_name(result, mistake.predicted)}": _WRONG,
        }
        for line, (caption, colour) in enumerate(captions.items()):
            draw.text((left, top + _THUMBNAIL + 3 + line * _LINE), _fitted(caption, width - 8), colour, _FONT)
    return panel


def draw_report(model: Any, result: Evaluation) -> Image.Image:
    left, right = _matrix(result), _mistakes(model, result)
    top = 2 * _MARGIN + _LINE
    sheet = Image.new("RGB", (left.width + right.width + 4 * _MARGIN, top + max(left.height, right.height)), "white")
    ImageDraw.Draw(sheet).text((_MARGIN, _MARGIN - 6), result.summary(), "black", _HEADING)
    sheet.paste(left, (_MARGIN, top))
    sheet.paste(right, (left.width + 3 * _MARGIN, top))
    return sheet
