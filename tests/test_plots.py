"""The plots and the report."""

import base64
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from helpers import SHORT_FIT
from matplotlib import pyplot

from dca import pl
from dca.api import DCAError, dca, noise_test, report

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_plots_show_the_fitted_values(default_fit, adata):
    result, model = default_fit
    for source in default_fit:
        line = pl.losses(source, show=False).lines[0]
        assert list(line.get_ydata()) == model.history["loss"]
        assert sum(bar.get_height() for bar in pl.evidence(source, show=False).patches) == 60
    axes = pl.latent(result, "group", show=False)
    assert len(axes.collections[0].get_offsets()) == 300
    assert [text.get_text() for text in axes.get_legend().texts] == ["group1", "group2", "group3"]
    assert len(pl.latent(result, "size_factors", show=False).figure.axes) == 2
    noise_result = noise_test(adata, "group")
    points = pl.noise(noise_result, show=False).collections[0].get_offsets()
    np.testing.assert_array_equal(points[:, 1], noise_result.zero_fraction)


@pytest.mark.parametrize("options", [{}, {"key_added": "denoised"}, {"layer": "true"}])
def test_markers_before_and_after(options, adata):
    dca(adata, **options)
    before, after = pl.markers(adata, "group", show=False)
    genes = [label.get_text() for label in before.get_yticklabels()]
    assert adata.var.loc[genes, "marker"].all()
    noise = [np.abs(np.diff(axes.images[0].get_array())).mean() for axes in (before, after)]
    assert noise[1] < noise[0]


def test_ax_and_show(default_fit, monkeypatch):
    show_calls = []
    monkeypatch.setattr(pyplot, "show", lambda: show_calls.append(True))
    ax = pyplot.subplots()[1]
    assert pl.evidence(default_fit[0], ax=ax) is ax
    assert not show_calls
    assert pl.evidence(default_fit[0]) is None
    assert show_calls


def test_missing_result_error_names_the_remedy(adata):
    with pytest.raises(DCAError, match="return_info=True"):
        pl.losses(adata)


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained(table_path, run_cli, default_fit):
    page = ReportParser(run_cli(table_path, "--report") / "report.html")
    assert len(page.sources) == 6
    for source in page.sources:
        assert base64.b64decode(source.removeprefix("data:image/png;base64,")).startswith(
            b"\x89PNG"
        )
    assert f"held-out gain is {default_fit[1].summary['held_out_gain']:.3f}" in page.text
    assert "Eraslan" in page.text


def test_report_escapes_names(adata, tmp_path):
    markup = '<script>alert("x")</script> $\\frac{$'
    adata.var_names = [f"{markup}{number}" for number in range(60)]
    adata.obs[markup] = [f"{markup}{group}" for group in adata.obs["group"]]
    model = dca(adata, "latent", batch_key=markup, return_model=True, **SHORT_FIT)
    report(model, adata, tmp_path / "report.html", label_key=markup)
    page = ReportParser(tmp_path / "report.html")
    assert "script" not in page.tags
    assert markup in page.text
