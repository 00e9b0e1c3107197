"""The table reader, on the dialects that spreadsheets and bioinformatics programs write."""

import csv
import gzip
import io

import numpy as np
import pytest

from dca.data import store
from dca.errors import DCAError
from dca.io import read_counts
from dca.readers import table

GENES, CELLS = ["Actb", "Cd3e", "Gata1", "Sfpi1"], ["a", "b", "c"]
COUNTS = [[5, 0, 100000], [0, 1, 2], [3, 4, 0], [7, 0, 1]]
BODY = "Actb,5,0,100000\nCd3e,0,1,2\nGata1,3,4,0\nSfpi1,7,0,1\n"
CLEAN = "gene,a,b,c\n" + BODY
R_TABLE = '"a" "b" "c"\n"Actb" 5 0 1e+05\n"Cd3e" 0 1 2\n"Gata1" 3 4 0\n"Sfpi1" 7 0 1\n'


def map_lines(transform, text=CLEAN):
    return "".join(transform(line) + "\n" for line in text.splitlines())


def insert_columns(header, values):
    return f"Geneid,{header},a,b,c\n" + map_lines(lambda s: s.replace(",", f",{values},", 1), BODY)


DIALECTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "aligned spaces": map_lines(lambda line: "  " + line.replace(",", "   ")),
    "pandas": ",a,b,c\n" + BODY,
    "pandas with index name": ",a,b,c\ngene,,,\n" + BODY,
    "R write.table": R_TABLE,
    "R write.csv": '"",' + R_TABLE.replace(" ", ","),
    "short header": "a,b,c\n" + BODY,
    "all quoted": map_lines(lambda line: '"' + line.replace(",", '","') + '"'),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "comments": "# made, by, some, tool\n" + CLEAN.replace("Gata1", "# note\nGata1"),
    "commented header": "#" + CLEAN,
    "titles": "Counts of day 1,,,\nExported,2024\n,,,\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "trailing separators": map_lines(lambda line: line + ",,"),
    "empty columns": map_lines(lambda line: "," + line.replace(",", ",,", 2)),
    "padding": map_lines(lambda line: line.replace(",", " , ") + " "),
    "full-width digits": CLEAN.replace("100000", "１０００００"),
    "floats": "gene,a,b,c\n" + map_lines(lambda line: line + ".0", BODY),
    "decimal commas": "gene;a;b;c\n" + map_lines(lambda line: line.replace(",", ";") + ",0", BODY),
    "featureCounts": "# Program:featureCounts\n"
    + insert_columns("Chr,Start,End,Strand,Length", "22,1;5,4;9,+;+,113").replace(",", "\t"),
    "featureCounts, one exon": insert_columns("Chr,Start,End,Strand,Length", "22,1,4,-,113"),
    "descriptions": insert_columns("Description", '"beta, actin"'),
    "row numbers": "," + CLEAN.replace("\n", "\n1,").removesuffix("1,"),
    "names last": map_lines(lambda line: ",".join(line.split(",")[1:] + line.split(",")[:1])),
    "HTSeq": CLEAN + "__no_feature,9,9,9\n__alignment_not_unique,8,8,8\n",
    "totals": "gene,a,b,c,Total\n" + map_lines(lambda s: s + ",9", BODY + "Total,15,5,100003\n"),
}
INVALID_TABLES = {
    "": "empty",
    "just some words\n": "no table of counts",
    "gene,a,b,c\n": "no table of counts",
    BODY: "no header",
    "a,b,\n5,0,Actb\n1,2,Cd3e\n": "names seem to be in the last column",
    "5,0,9\n0,1,2\n3,4,0\n": "no header",
    "a,b,c\n5,0,9\n0,1,2\n3,4,0\n": "no row names",
    "gene1,gene2,gene3\n5,0,9\n7,1,2\n3,4,0\n": "no row names",
    "type,T,T,B\n" + CLEAN: "Lines 1 and 2 both look like headers",
    CLEAN[:-5]: "Line 5 ends early: 'Sfpi1' has no value for 'b'",
    "gene,a,b,c,d\n" + BODY: "'Actb' has no value for 'd'",
    CLEAN.replace("3,4,0", "3,4,0,8"): "Line 4 has 1 more",
    CLEAN.replace("3,4,0", "3,x,0"): r"Line 4: 'x' is not a number \(row 'Gata1', column 'b'\)",
    CLEAN.replace("5,0,100000", "x,y,9"): "not a number|both look like",
    CLEAN.replace("3,4,0", "3,,0"): "missing: cell 'b', gene 'Gata1'",
    CLEAN.replace("5,0,100000", "NA,NA,NA"): "missing: cell 'a', gene 'Actb'",
    R_TABLE.replace('"Cd3e"', '"Cd3e" ""'): "Line 3 has 1 more",
    CLEAN.replace("Gata1", '"Gata1'): "Line 4 ends early",
    CLEAN.replace("3,4,0", "3,Inf,0"): "infinite: cell 'b', gene 'Gata1'",
    CLEAN.replace("3,4,0", "3,1e13,0"): "above the limit",
    CLEAN.replace("Gata1", ""): "Line 4 has counts but no name",
    CLEAN.replace(",b,", ",,"): "Column 3 has no name",
    CLEAN.replace("100000", '"100,000"'): "100,000 in line 2 is ambiguous",
    CLEAN.replace(",", ";").replace("100000", "100.000"): "100.000 in line 2 is ambiguous",
    "gene,a,b\nx,0,0\ny,0,0\n": "Every count is zero",
    ",x,y\nAAACCTGAGC-1,1,2\nAAACCTGTTT-1,3,4\n": "barcodes.*Add -t",
}


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "counts.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_counts(path, **options)

    return read_content


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_equals_clean_table(dialect, is_gzipped, read_content):
    adata = read_content(
        gzip.compress(DIALECTS[dialect].encode()) if is_gzipped else DIALECTS[dialect]
    )
    assert (list(adata.var_names), list(adata.obs_names)) == (GENES, CELLS)
    assert adata.X.T.toarray().tolist() == COUNTS


@pytest.mark.parametrize(("content", "cause"), INVALID_TABLES.items(), ids=INVALID_TABLES.values())
def test_error_names_the_cause(content, cause, read_content):
    with pytest.raises(DCAError, match=cause):
        read_content(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("Actb", "Äctb").encode("cp1252"), "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "truncated"),
        (b"\xd0\xcf\x11\xe0 and so on", "workbook"),
        (b"<!DOCTYPE html><p>404", "HTML"),
        (b"PAR1\x15\x04", "Parquet"),
        (gzip.compress(b"X\n\0\0\0\3"), "R data"),
    ],
)
def test_unsupported_encoding_or_format(content, cause, read_content):
    with pytest.raises(DCAError, match=cause):
        read_content(content)


@pytest.mark.parametrize("header", [",1,2,3", "1,2,3", "gene,1,2,3", "Gene ID,1,2,3"])
def test_numeric_column_names(header, read_content):
    adata = read_content(f"{header}\n{BODY}")
    assert (list(adata.obs_names), list(adata.var_names)) == (["1", "2", "3"], GENES)


@pytest.mark.parametrize("header", ["Entrez Gene IDs,a,b", ",a,b", "a,b"])
def test_numeric_row_names(header, read_content):
    adata = read_content(f"{header}\n100,1,2\n007,3,4\n9,5,6\n")
    assert (list(adata.var_names), list(adata.obs_names)) == (["100", "007", "9"], ["a", "b"])


def test_transpose(read_content):
    assert read_content(CLEAN, transpose=True).X.toarray().tolist() == COUNTS
    with pytest.raises(DCAError, match="missing: cell 'Gata1', gene 'b'"):
        read_content(CLEAN.replace("3,4,0", "3,,0"), transpose=True)
    with pytest.raises(DCAError, match="Leave out -t"):
        read_content(",AAACCTGAGC-1,AAACCTGTTT-1\nx,1,2\ny,3,4\n", transpose=True)


def test_programming_error_is_not_reported_as_damage(read_content, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_VALUES", None)
    with pytest.raises(TypeError):
        read_content(CLEAN)


def test_decimal_commas(read_content):
    values = read_content("gene;a;b\nx;1,234;500\ny;0,5;90,25\n").X.toarray()
    np.testing.assert_allclose(values, [[1.234, 0.5], [500, 90.25]], rtol=1e-6)


@pytest.mark.parametrize("seed", range(60))
def test_round_trip(seed, read_content, monkeypatch):
    """Read random names, counts and dialects in small blocks, in memory or via a scratch file."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(table, "BLOCK_VALUES", 20)
    monkeypatch.setattr(store, "MEMORY_LIMIT", int(rng.choice([15, 10**6])))
    special = [
        "007",
        "NA",
        "1-Mar",
        "1e5",
        "β",
        "细胞",
        "a b",
        "a,b",
        "a;b",
        'a"b',
        "#NAME?",
        "x",
        "x",
    ]

    def generate_names(prefix):
        count = rng.integers(3, 30)
        return [rng.choice(special) if rng.random() < 0.3 else f"{prefix}{i}" for i in range(count)]

    genes, cells = generate_names("g"), generate_names("c")
    counts = rng.poisson(rng.gamma(0.5, 200, (len(genes), len(cells))))
    counts = counts + (rng.random(counts.shape) < 0.1) / 4 if seed % 3 == 0 else counts
    file = io.StringIO()
    writer = csv.writer(
        file,
        delimiter=rng.choice([",", "\t", ";", " "]),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])),
    )
    writer.writerow([[], [""], ["gene"]][rng.integers(3)] + cells)
    writer.writerows([gene, *row] for gene, row in zip(genes, counts.tolist(), strict=True))
    adata = read_content(file.getvalue())
    assert (list(adata.var_names), list(adata.obs_names)) == (genes, cells)
    np.testing.assert_array_equal(adata.X.toarray().T, counts)
