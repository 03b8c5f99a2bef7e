"""Each case is converted, and loaded through the runtime's own loaders."""

import shutil

import pytest

import qconvert
from tests.runtimes.cases import CASES, SCHEMES


def marked(case):
    marks = [pytest.mark.xdist_group(case.runtime)]
    marks += [pytest.mark.xfail(reason=case.fault, strict=True)] if case.fault else []
    marks += [pytest.mark.skip(reason=case.unchecked)] if case.unchecked else []
    return pytest.param(case, id=case.id, marks=marks)


@pytest.mark.parametrize("case", list(map(marked, CASES)))
def test_loads_or_is_refused(case, runtime, source):
    options = {"runtime": case.runtime, "method": "rtn", "device": "cpu"} | SCHEMES[case.scheme] | case.options
    ranks = options.get("tensor_parallel", 1)
    if case.refused:
        with pytest.raises(qconvert.QConvertError, match=case.refused):
            qconvert.quantize(source(case.family), "out", **options)
        return
    qconvert.quantize(source(case.family), "out", **options)
    report = runtime(case.runtime).check("out", ranks)
    assert not report["problems"], " | ".join(report["problems"][:4])
    assert report["quantized"] > 0
    shutil.rmtree("out")
