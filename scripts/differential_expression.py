"""Measure the false discoveries and the power of the differential expression test."""

import numpy as np
from harness import Harness, create_parser, print_record

from dca.api import run_differential_expression

SPLIT_COUNT = 15
PLANTED_GENE_COUNT, PLANTED_TYPE, PLANTED_FOLD = 30, "CD14 Mono", 4


def score_splits(harness: Harness, case: str) -> None:
    """Assign Kang's eight untreated donors to two conditions at random, and test each type."""
    adata = harness.read_dataset("kang_ifnb_2000g")
    is_used = (adata.obs["label"] == PLANTED_TYPE) | (case == "null")
    adata = adata[is_used & (adata.obs["condition"] == "ctrl")].copy()
    counts, donors = adata.X.toarray(), adata.obs["donor"].to_numpy(str)
    is_target = adata.obs["label"].to_numpy(str) == PLANTED_TYPE
    rng, records = np.random.default_rng(0), []
    for _ in range(SPLIT_COUNT):
        is_treated = np.isin(donors, rng.permutation(np.unique(donors))[:4])
        eligible_genes = np.flatnonzero(counts[is_target].mean(0) > 0.3)
        genes = rng.choice(eligible_genes, PLANTED_GENE_COUNT * (case == "planted"), replace=False)
        entries, thinned = np.ix_(is_target & is_treated, genes), counts.copy()
        thinned[entries] = rng.binomial(counts[entries].astype("int64"), 1 / PLANTED_FOLD)
        adata.X, adata.obs["split"] = thinned, is_treated
        table = run_differential_expression(
            adata, condition_key="split", sample_key="donor", groupby="label"
        ).dropna(subset="pvalue")
        is_planted = (table["group"] == PLANTED_TYPE) & table["gene"].isin(adata.var_names[genes])
        is_discovery = table["padj"] < 0.05
        false_fractions = (is_discovery & ~is_planted).groupby(table["group"]).sum() / (
            is_discovery.groupby(table["group"]).sum().clip(1)
        )
        record = {
            "null_p_below_005": np.mean(table["pvalue"][~is_planted] < 0.05),
            "null_discovered": is_discovery[~is_planted].mean(),
            "false_discovery_rate": false_fractions.mean(),
        }
        if len(genes):
            record["power"] = is_discovery[is_planted].sum() / len(genes)
            record["log2_fold"] = table["log2FoldChange"][is_planted].median()
        records.append(record)
    print_record(case=case, **{key: np.mean([r[key] for r in records]) for key in records[0]})


def main() -> None:
    cases = ("null", "planted")
    arguments = create_parser(__doc__, cases).parse_args()
    for case in arguments.cases or cases:
        score_splits(Harness.from_arguments(arguments), case)


if __name__ == "__main__":
    main()
