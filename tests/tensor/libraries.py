"""Runs other libraries' array API code on NumPy arrays and on tensors, and prints what differs.

It is a process of its own because SciPy reads SCIPY_ARRAY_API once, when it is imported.
"""

import json
import pickle
import sys
import traceback

import numpy as np
import scipy.fft
import sklearn
import xarray
from einops import array_api as einops
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import aioflow as af


def pca(x, labels, targets):
    for options in [
        {"n_components": 3, "svd_solver": "full"},
        {"n_components": 0.9, "svd_solver": "covariance_eigh", "whiten": True},
        {"n_components": 3, "svd_solver": "randomized", "power_iteration_normalizer": "QR"},
    ]:
        model = PCA(**options, random_state=0)
        reduced = model.fit_transform(x)
        yield from (reduced, model.components_, model.explained_variance_ratio_)
        yield from (model.inverse_transform(reduced), model.score_samples(x))


def ridge(x, labels, targets):
    for wanted, weights in [(targets, None), (x[:, :2] * 2, abs(targets))]:
        model = Ridge(alpha=0.5, solver="svd").fit(x, wanted, sample_weight=weights)
        yield from (model.coef_, model.intercept_, model.predict(x))


def discriminant_analysis(x, labels, targets):
    model = make_pipeline(StandardScaler(), LinearDiscriminantAnalysis()).fit(x, labels)
    yield from (model.predict(x), model.predict_proba(x), abs(model.transform(x)), model[-1].coef_)


def transforms(x, labels, targets):
    for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftn", "rfft2", "fftshift"):
        yield getattr(scipy.fft, name)(x)
    yield scipy.fft.irfftn(scipy.fft.rfftn(x, s=(9, 7), norm="ortho"), s=(9, 7), axes=(0, 1))
    yield scipy.fft.fft(x, n=12, axis=0, norm="forward")


def rearrangements(x, labels, targets):
    yield einops.rearrange(x, "(a b) c -> a (c b)", a=3)
    yield einops.rearrange([x, -x], "n a c -> a c n")
    yield einops.repeat(x, "a c -> a r c", r=3)
    for reduction in ("max", "mean", "sum"):
        yield einops.reduce(x, "(a b) c -> c a", reduction, a=3)
    packed, layout = einops.pack([x, targets], "a *")
    yield from (packed, *einops.unpack(packed, layout, "a *"))


def saved_estimators(x, labels, targets):
    fitted = Ridge(solver="svd").fit(x, targets)
    yield pickle.loads(pickle.dumps(fitted)).predict(x)


def labelled_arrays(x, labels, targets):
    rows = {"group": ("row", np.asarray(labels))}
    whole = xarray.DataArray(x, dims=("row", "column"), coords=rows)
    gappy = whole.where(abs(whole) > 0.5)
    groups = gappy.groupby("group")
    for result in (
        gappy.mean(),
        gappy.mean("row", dtype="float64"),
        gappy.std("row"),
        gappy.var("row", ddof=1),
        gappy.sum("column"),
        gappy.max("row") - gappy.min("row"),
        gappy.coarsen(row=10).mean(),
        whole.std("row", skipna=False, dtype="float64"),
        whole.quantile([0.2, 0.5], "row", skipna=False).astype(x.dtype),
        groups.mean(),
        groups.std(),
        whole.groupby("group") - groups.mean(),
    ):
        yield result.data


def compare(use, device, dtype):
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, 90)
    x = (random.normal(size=(90, 6)) * np.arange(1, 7) + labels[:, None] ** 2).astype(dtype)
    arrays = x, labels, x @ random.normal(size=6).astype(dtype)
    expected = list(use(*arrays))
    with sklearn.config_context(array_api_dispatch=True):
        results = list(use(*[af.asarray(each, device=device) for each in arrays]))
    for ours, theirs in zip(results, expected, strict=True):
        assert isinstance(ours, af.Tensor) and ours.device == device, ours
        limit = (1e-9 if dtype == "float64" else 2e-4) * max(abs(theirs).max(), 1)
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=limit, strict=True)


def main(devices):
    problems = {}
    estimators = pca, ridge, discriminant_analysis, saved_estimators
    for use in (*estimators, transforms, rearrangements, labelled_arrays):
        problems[use.__name__] = ""
        for device in devices:
            for dtype in ("float64", "float32"):
                try:
                    compare(use, device, dtype)
                except Exception:
                    problems[use.__name__] += f"{dtype} on {device}: {traceback.format_exc()}"
    print(json.dumps(problems))


if __name__ == "__main__":
    main(sys.argv[1:])
