"""Runs several samplers on the same prompts, and weighs their scores against their passes."""

import base64
import dataclasses
import io
import itertools
import math
import secrets
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from jetjax import api, checks
from jetjax.config import GenerationConfig
from jetjax.decoding.block import Opaque, Sampler
from jetjax.engine.intake import Prompts, list_prompts, make_tasks
from jetjax.model.params import Params, check_weights
from jetjax.outputs import Completion
from jetjax.progress import progress_bar

type Setting = str | Sampler | GenerationConfig
type Entry = Setting | Sequence[Setting]

_COLUMNS = ("sampler", "setting", "accuracy", "±", "passes", "tokens/pass")


class Row(NamedTuple):
    sampler: str  # Rows with one name make one curve.
    setting: str  # What sets it apart on that curve.
    accuracy: float  # The mean score.
    standard_error: float  # Over prompts, and NaN for a single one.
    forward_passes: float  # The mean for one completion.
    tokens_per_pass: float
    completions: list[Completion]

    def cells(self) -> tuple[str, ...]:
        scores = (f"{self.accuracy:.3f}", f"{self.standard_error:.3f}")
        costs = (f"{self.forward_passes:.1f}", f"{self.tokens_per_pass:.2f}")
        return (self.sampler, self.setting, *scores, *costs)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Prints as a table. A notebook shows the table and the plot."""

    rows: list[Row]

    def plot(self, axes: Any = None) -> Any:
        """Draws accuracy against forward passes, on `axes` or anew, and returns the figure."""
        from matplotlib.figure import Figure  # Not pyplot, which would need a display or a backend.

        if axes is None:
            axes = Figure(figsize=(8, 4.2), layout="constrained").subplots()
        for index, name in enumerate(dict.fromkeys(row.sampler for row in self.rows)):
            points = [
                (row.forward_passes, row.accuracy, row.standard_error)
                for row in self.rows
                if row.sampler == name
            ]
            passes, accuracy, error = zip(*sorted(points), strict=True)
            # Hollow markers of falling size stay visible when samplers tie.
            marker = {"marker": "osD^vP*X"[index % 8], "markersize": 11 - index % 8 * 0.8}
            label = name.replace("$", r"\$").lstrip("_")
            axes.errorbar(passes, accuracy, error, label=label, fillstyle="none", lw=1.3, **marker)
        axes.set(xlabel="forward passes per completion", ylabel="accuracy (mean score)")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return axes.figure

    def __repr__(self) -> str:
        table = [_COLUMNS, *(row.cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        line = "  ".join(f"{{:{'<' if i < 2 else '>'}{width}}}" for i, width in enumerate(widths))
        return "\n".join(line.format(*cells) for cells in table)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            sides = ("left" if index < 2 else "right" for index in range(len(cells)))
            pairs = zip(sides, map(escape, cells), strict=True)
            style = "padding:2px 8px;text-align"
            return "".join(f'<{tag} style="{style}:{side}">{cell}</{tag}>' for side, cell in pairs)

        lines = [line("th", _COLUMNS), *(line("td", row.cells()) for row in self.rows)]
        image = io.BytesIO()
        self.plot().savefig(image, format="png", dpi=90)
        source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        return (
            f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"
            f'<img alt="Accuracy against forward passes" src="{source}">'
        )


def compare_samplers(
    params: Params,
    prompts: Prompts,
    samplers: Iterable[Entry] | Mapping[str, Entry],
    score: Callable[[Completion], float],
    cfg: GenerationConfig | None = None,
    *,
    denoising_steps: Iterable[int] | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Generates with each sampler in turn, all under one seed, and scores every completion.

    `samplers` is a list, or a dict that names its entries. An entry is a sampler, a whole config,
    or a list of those, which makes a curve. `denoising_steps` runs each at all of those counts.
    """
    check_weights(params)
    cfg = GenerationConfig() if cfg is None else cfg
    if not isinstance(cfg, GenerationConfig):
        raise ValueError(f"cfg must be one GenerationConfig, not {cfg!r:.80}")
    if not callable(score):
        raise ValueError(f"score must be a function of a Completion, not {score!r:.80}")
    if not (listed := list_prompts(prompts)):
        raise ValueError("there are no prompts to compare the samplers on")
    if cfg.seed is None:
        cfg = dataclasses.replace(cfg, seed=secrets.randbits(63))
    if not (runs := list(_runs(samplers, cfg, _several(denoising_steps)))):
        raise ValueError("there is nothing to compare: samplers or denoising_steps is empty")
    for name, _, config in runs:  # So that a mistake in the last does not waste the others' time.
        try:
            make_tasks(params, [[0]], config)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error

    rows = []
    with progress_bar(progress, desc="Comparing", total=len(runs), unit=" run", leave=False) as bar:
        for name, setting, config in runs:
            completions = api.generate(params, listed, config, progress=False)
            rows.append(_row(name, setting, completions, score))
            bar.update()
    return Comparison(rows)


def _runs(
    samplers: Any, base: GenerationConfig, step_counts: Sequence[int | None]
) -> Iterator[tuple[str, str, GenerationConfig]]:
    """Each row's name, setting and config."""
    named = isinstance(samplers, Mapping)
    entries = samplers.items() if named else enumerate(_several(samplers), 1)
    taken = set()
    for key, entry in entries:
        configs = [_config(setting, base) for setting in _several(entry)]
        labels = [_difference(config, base) for config in configs]
        name = str(key)
        if labels and not named:
            name = labels[0].partition("(")[0] if len(labels) > 1 else labels[0]
            labels = [label if label != name else "" for label in labels]
            name += f" #{key}" if name in taken else ""
            taken.add(name)
        for (config, label), count in itertools.product(
            zip(configs, labels, strict=True), step_counts
        ):
            if count is None:
                yield name, label, config
            else:
                setting = f"{label}, steps={count}" if label else f"steps={count}"
                yield name, setting, dataclasses.replace(config, denoising_steps=count)


def _config(setting: Setting, base: GenerationConfig) -> GenerationConfig:
    if not isinstance(setting, GenerationConfig):
        return dataclasses.replace(base, sampler=setting)
    return setting if setting.seed is not None else dataclasses.replace(setting, seed=base.seed)


def _difference(config: GenerationConfig, base: GenerationConfig) -> str:
    """Its sampler, and whatever else sets it apart from `base`."""
    own = {name: value for name, value in vars(config).items() if name != "sampler"}
    changed = (f"{name}={value}" for name, value in own.items() if value != getattr(base, name))
    return ", ".join([_describe(config.sampler or "default"), *changed])


def _several(value: Any) -> list[Any]:
    single = isinstance(value, str) or callable(value) or not isinstance(value, Iterable)
    return [value] if single else list(value)


def _describe(value: Any) -> str:
    """A name, or a class with its floats and whichever other fields are not at their default."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        return f"{value:g}"
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Opaque):
        return getattr(value, "__name__", None) or f"{value!r:.40}"
    shown = []
    for field in dataclasses.fields(value):
        text = _describe(own := getattr(value, field.name))
        if isinstance(own, float) or text != _describe(field.default):
            shown.append(f"{field.name}={text}")
    return f"{type(value).__name__}({', '.join(shown)})"


def _row(
    name: str, setting: str, completions: list[Completion], score: Callable[[Completion], Any]
) -> Row:
    by_prompt: dict[int, list[float]] = {}
    for completion in completions:
        value = score(completion)
        value = float(value) if np.asarray(value).dtype == bool and not np.ndim(value) else value
        value = checks.real_number("a score", value, -math.inf)
        by_prompt.setdefault(completion.prompt_index, []).append(value)
    # Samples of one prompt are not independent, so the prompt is the unit.
    means = [statistics.fmean(scores) for scores in by_prompt.values()]
    error = statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else math.nan
    passes = sum(completion.forward_passes for completion in completions)
    tokens = sum(len(completion.token_ids) for completion in completions)
    mean_passes = passes / len(completions)
    return Row(
        name, setting, statistics.fmean(means), error, mean_passes, tokens / passes, completions
    )
