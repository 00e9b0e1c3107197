"""Infer a table's separator, header and count columns from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from dca.errors import DCAError, format_names

SEPARATORS = ("\t", ";", ",", " ")
MISSING_VALUES = frozenset(["", "na", "nan", "n/a", "#n/a", "null", "none"])
# Totals that HTSeq, STAR and spreadsheets write as rows or columns.
SUMMARY_NAME = re.compile(
    r"(__)?(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
    r"|N_(unmapped|multimapping|noFeature|ambiguous)|(grand )?(total|sum)s?",
    re.IGNORECASE,
)
# The names of numeric annotations. They depend on the axis, because GC is also a gene.
GENE_ANNOTATION_NAME = re.compile(
    r"chr(om(osome)?)?([ _.]name)?|seqnames?|strand|tss"
    r"|((gene|tx|transcript|chr(om)?|exon|cds)[ _.]?)?(start|end)([ _.]pos(ition)?)?"
    r"|([a-z_. ]*[ _.]|gene|tx|eff(ective)?|exon|cds|transcript)?(length|width|len)([ _.]k?bp?)?"
    r"|(gene|percent(age)?|pct)?[ _.]*(gene[ _.])?gc([ _.]?(content|percent|pct|fraction))?"
    r"|(entrez|gene)[ _.]?(gene)?[ _.]?id|entrez(gene)?|n_?cells(_by_counts)?|(mean|total)_counts",
    re.IGNORECASE,
)
CELL_ANNOTATION_NAME = re.compile(
    r"(n|num|total|log1p_\w+)[ _.]?(umi|gene|count|feature|read)s?([ _.].+)?|umis?([ _.]counts?)?"
    r"|(percent|pct|frac(tion)?)[ _.].+|.*[ _.]score|(\w+[ _.])?clusters?([ _.]?id)?"
    r"|leiden.*|louvain.*"
    r"|.+_snn_res.*|(umap|t[ _.-]?sne)[ _.]?\d|pc_\d+|[xy]_(centroid|coord\w*)|center_?[xy].*"
    r"|size[ _.]?factors?|lib(rary)?[ _.]?size|orig\.ident|cell[ _.]?(id|type|area)|pseudotime"
    r"|fov|batch|donor|sample|patient|plate|replicate|condition|label|group|age|day|time(point)?",
    re.IGNORECASE,
)
_CELL_LABEL_NAME = re.compile(
    r"(cell|barcode)([ _.]?(index|id|barcode|name|label))?|fov", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf", re.IGNORECASE)
_WORD = "gene|cell|barcode|feature|sample|entrez|ensembl|symbol|name|id|index|row|transcript"
_LABEL_COLUMN_NAME = re.compile(rf"(({_WORD})s?[ _.-]?)+|unnamed: 0|x", re.IGNORECASE)

type NumberedLine = tuple[int, str]


@dataclass(frozen=True)
class TableLayout:
    """Column indices start at 0, and line numbers at 1. ``header`` has a field for each column."""

    separator: str
    header: list[str]
    label_column: int
    count_columns: list[int]
    annotation_columns: list[int]
    summary_columns: list[int]
    first_data_line: int


def split_fields(line: str, separator: str) -> list[str]:
    """Return the unquoted and stripped fields, without trailing empty ones."""
    line = line.strip() if separator == " " else line
    if '"' in line:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        fields = line.split(None if separator == " " else separator)
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def infer_layout(lines: Sequence[NumberedLine], cells_are_rows: bool) -> TableLayout:
    """Infer the layout from the file's first non-blank ``lines``."""
    separator = _infer_separator([line for _, line in lines])
    rows = [(number, fields) for number, line in lines if (fields := split_fields(line, separator))]
    numeric_rows = [fields for _, fields in rows if any(map(_is_number, fields[1:]))]
    width = Counter(map(len, reversed(numeric_rows))).most_common(1)[0][0]
    full_rows = [fields for fields in numeric_rows if len(fields) == width]
    # The first full row may be a header with numeric names.
    columns = list(zip(*(full_rows[1:] or full_rows), strict=True))
    label = next(index for index, column in enumerate(columns) if any(column))
    numeric = [index for index in range(label + 1, width) if _is_numeric_column(columns[index])]
    if not numeric:
        raise DCAError("The table has no column of counts.")

    leading = list(takewhile(lambda row: not row[label], (r for _, r in rows if len(r) == width)))
    if len(leading) > 1:
        names = format_names(row[label + 1] for row in leading)
        raise DCAError(f"The rows {names} annotate the columns. Keep only the row of their names.")
    header, first_data_line = _find_header(rows, width, label, numeric)
    has_numeric_labels = all(map(_is_number, columns[label]))
    if len(header) < width and width - 1 not in numeric and has_numeric_labels:
        raise DCAError("The row names seem to be in the last column. Make it the first column.")
    header = [""] * (width - len(header)) + header
    columns += [()] * (len(header) - width)
    numeric += range(width, len(header))
    # Row numbers or counts may precede the label column.
    textual = sorted({*range(width)} - {*numeric})
    candidates = [index for index in textual if _LABEL_COLUMN_NAME.fullmatch(header[index])]
    if candidates and label not in candidates and has_numeric_labels:
        numeric, label = [label] * bool(header[label]) + numeric, candidates[0]
    numeric = [index for index in numeric if header[index] or any(columns[index])]
    annotation_name = CELL_ANNOTATION_NAME if cells_are_rows else GENE_ANNOTATION_NAME
    # A repeated name, such as GC for each germinal centre cell, is no annotation.
    matches = [index for index in numeric if annotation_name.fullmatch(header[index])]
    name_counts = Counter(header[index] for index in matches)
    numeric = sorted({*numeric} - {index for index in matches if name_counts[header[index]] == 1})
    summaries = [index for index in numeric if SUMMARY_NAME.fullmatch(header[index])]
    if not (counts := sorted({*numeric} - {*summaries})):
        raise DCAError("The table has no column of counts.")
    if unnamed := [index + 1 for index in counts if not header[index]]:
        raise DCAError(f"Column {unnamed[0]} has no name in the header.")
    annotations = [i for i in sorted({*range(width)} - {label, *numeric}) if any(columns[i])]
    if header[label].lower() == "fov":
        annotations.insert(0, label)
    return TableLayout(separator, header, label, counts, annotations, summaries, first_data_line)


def detect_missing_names(lines: Sequence[NumberedLine]) -> tuple[str, int] | None:
    """Return the separator and the width if the first row and column are plainly counts."""
    separator = _infer_separator([line for _, line in lines])
    rows = [split_fields(line, separator) for _, line in lines]
    if not all(row and all(map(_is_number, row)) for row in (rows[0], [r[0] for r in rows if r])):
        return None
    # Names would be unique.
    has_repeats = (
        len({*rows[0]}) < len(rows[0]) and len({r[0] for r in rows if r}) < len(rows) * 0.9
    )
    return (separator, len(rows[0])) if has_repeats else None


def has_cell_labels(layout: TableLayout) -> bool:
    """Return whether the header says that the rows are cells."""
    return bool(_CELL_LABEL_NAME.fullmatch(layout.header[layout.label_column]))


def check_labels(layout: TableLayout, labels: Sequence[str]) -> None:
    """Reject a label column that holds counts instead of names, or one name many times."""
    if len(labels) > 20 and len({*labels}) < len(labels) / 2 and len(layout.header) <= 8:
        raise DCAError(
            "The row names repeat, as in a table with a row for each cell and gene. Name the "
            "columns of such a table cell, gene and count."
        )
    name, count_name = (layout.header[i] for i in (layout.label_column, layout.count_columns[0]))
    if not name or not all(map(_is_number, labels)):
        return
    is_label_column = (
        _LABEL_COLUMN_NAME.fullmatch(name) or has_cell_labels(layout) or _is_increasing(labels)
    )
    if not is_label_column or _mask_identifiers(name) == _mask_identifiers(count_name):
        raise DCAError(
            f"The table has no row names: its first column, {name!r}, holds numbers like the "
            "others. Add the names as a first column or, if these are the names, rename it 'id'."
        )


def _infer_separator(lines: Sequence[str]) -> str:
    """Return the first separator that yields a numeric field in most lines."""
    match_counts = {}
    for separator in SEPARATORS:
        rows = (split_fields(line, separator) for line in lines if separator in line)
        match_counts[separator] = sum(any(map(_is_number, fields[1:])) for fields in rows)
        if match_counts[separator] > len(lines) / 2:
            return separator
    if not any(match_counts.values()):
        raise DCAError(
            "There is no table of counts in the file. Expected a header, then rows of a name and "
            "numbers, separated by commas, tabs, semicolons or spaces."
        )
    return max(match_counts, key=match_counts.__getitem__)


def _find_header(
    rows: Sequence[tuple[int, list[str]]], width: int, label: int, numeric: Sequence[int]
) -> tuple[list[str], int]:
    """Return the header's fields, and the number of the first line after it."""

    def is_data_row(fields: list[str]) -> bool:
        values = (fields[index] for index in numeric if index < len(fields))
        number_count = sum(_is_number(value) or value.lower() in ("na", "nan") for value in values)
        is_comment = fields[0].startswith("#") and len(fields) != width
        return number_count > len(numeric) / 2 and not is_comment

    start = next((i for i, (_, fields) in enumerate(rows) if is_data_row(fields)), len(rows) - 1)
    number, fields = rows[start]
    candidates = [row for row in rows[:start] if len(row[1]) >= max(width - 1, min(width, 2))]
    uncommented = [row for row in candidates if not row[1][0].startswith("#")]
    # A header of numeric names resembles a data row.
    if not uncommented and (
        not any(fields[label : label + 1])
        or len(fields) == width - 1
        or (not candidates and _is_numeric_header(fields[label], fields[label + 1 :]))
    ):
        return fields, number + 1
    if not candidates:
        raise DCAError(
            f"The table has no header: line {number} starts with {', '.join(fields[:4])}. Add a "
            "first line with the column names."
        )
    number, fields = (uncommented or candidates)[-1]
    if conflicting := [row for row in uncommented[:-1] if len(row[1]) == len(fields) > 2]:
        raise DCAError(f"Lines {conflicting[-1][0]} and {number} both look like headers. Keep one.")
    if fields[0] == "#" and len(fields) > width:
        fields = fields[1:]
    # pandas may write the index name on a separate line.
    following = [row for row in rows[:start] if row[0] > number]
    if following and len(following[0][1]) == 1 and _LABEL_COLUMN_NAME.fullmatch(following[0][1][0]):
        number = following[0][0]
    return fields, number + 1


def _is_number(field: str) -> bool:
    return field.isdecimal() or _NUMBER.fullmatch(field) is not None


def _is_numeric_column(column: Sequence[str]) -> bool:
    return any(map(_is_number, column)) or all(field.lower() in MISSING_VALUES for field in column)


def _is_numeric_header(label_name: str, names: Sequence[str]) -> bool:
    return bool(_LABEL_COLUMN_NAME.fullmatch(label_name.lstrip("# "))) or _is_increasing(names)


def _is_increasing(fields: Sequence[str]) -> bool:
    """Return whether the fields are increasing integers, and too many to be so by chance."""
    is_integer_sequence = len(fields) >= 8 and all(field.isdecimal() for field in fields)
    return is_integer_sequence and all(int(left) < int(right) for left, right in pairwise(fields))


def _mask_identifiers(name: str) -> str:
    return re.sub(r"\d+|[ACGT]{6,}", "#", name)
