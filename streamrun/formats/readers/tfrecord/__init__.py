"""The reader of TFRecord files of tf.Example messages. It needs neither TensorFlow nor protobuf."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import pyarrow as pa

from streamrun.config.values import FilePath
from streamrun.errors import Mistake, Problem, nearest, shown, suggest
from streamrun.formats.readers.tfrecord.columns import Form, Survey, column, read_schema, written_form
from streamrun.formats.readers.tfrecord.examples import Feature, changed_kind, features_of
from streamrun.formats.readers.tfrecord.frames import Places, blocks

__all__ = ["TFRecord"]

KEPT_BYTES = 2**28  # a larger file whose shapes are inferred is read twice

Decoded = tuple[Places, dict[str, Feature]]


class TFRecord:
    """TensorFlow's records of tf.Example, plain or gzipped. Each feature is a column, and an absent one is missing.

    schema: MindSpore's schema file. Only its columns are read. Without one, all features are, with inferred types.
    features: Types for some features, as in `{label: int64, photo: bytes, box: "float32[-1, 4]"}`.
    extra_records: Where a file has more records than the schema's `numRows`: `error`, `keep` them, or `drop` them.
    """

    extensions = (".tfrecord", ".tfrecords", ".tfrec")
    omits_missing = True

    def __init__(
        self,
        *,
        schema: FilePath | None = None,
        features: dict[str, str] | None = None,
        extra_records: Literal["error", "keep", "drop"] = "error",
    ) -> None:
        self.schema, self.extra_records = schema, extra_records
        self.forms, self.most_rows = read_schema(schema) if schema else ({}, None)
        self.forms |= {name: written_form(name, text) for name, text in (features or {}).items()}
        if extra_records != "error" and not self.most_rows:
            raise Mistake("'extra_records' has no effect without a schema that has 'numRows'.")

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        forms = self.forms
        decoded: Iterable[Decoded] = self._decode(file)
        if not self.schema or any(form.shape is None for form in forms.values()):
            forms, kept = self._infer(decoded)
            decoded = self._decode(file) if kept is None else kept
        for places, features in decoded:
            if not forms:
                raise places.mistake(0, "the records hold no feature.")
            columns = {name: column(name, form, features.get(name), places) for name, form in forms.items()}
            batch = pa.record_batch(columns)
            if self.most_rows and self.extra_records != "keep" and places.first + len(batch) > self.most_rows:
                left = self.most_rows - places.first
                if self.extra_records == "error":
                    message = f"the file goes on past the schema's numRows, which is {self.most_rows:,}."
                    raise places.mistake(left, f"{message} Correct that, or set 'extra_records' to keep or drop.")
                yield batch.slice(0, left)
                return
            yield batch

    def _decode(self, file: Path) -> Iterator[Decoded]:
        seen: set[str] = set()
        for block in blocks(file):
            features, names = features_of(block, self.forms if self.schema else None)
            seen.update(names)
            yield block.places, features
        if seen:
            self._refuse_misspelt(seen, file)

    def _refuse_misspelt(self, seen: set[str], file: Path) -> None:
        """A declared feature may be absent, as labels are from new rows. It may not be misspelt."""
        undeclared = sorted(seen - self.forms.keys())
        has_wrong_schema = self.schema and seen.isdisjoint(self.forms)
        for name in sorted(self.forms.keys() - seen):
            if has_wrong_schema or nearest(name, undeclared):
                raise Mistake(Problem(f"no record has the feature '{name}'.{suggest(name, undeclared)}", shown(file)))

    def _infer(self, decoded: Iterable[Decoded]) -> tuple[dict[str, Form], list[Decoded] | None]:
        """Every column's form, from all records, and the decoded blocks if they are few enough to keep."""
        surveys: dict[str, Survey] = {}
        kept: list[Decoded] | None = []
        for places, features in decoded:
            for name, feature in features.items():
                survey = surveys.setdefault(name, Survey(feature.kind))
                if survey.kind != feature.kind:
                    raise places.mistake(feature.records[0], changed_kind(name, survey.kind))
                survey.add(feature)
            if kept is not None and places.offsets[-1] <= KEPT_BYTES:
                kept.append((places, features))
            else:
                kept = None
        forms = dict(self.forms)
        for name, survey in surveys.items():
            if name not in forms or forms[name].shape is None:
                forms[name] = survey.form(forms.get(name))
        if not self.schema:
            forms = dict(sorted(forms.items()))
        return forms, kept
