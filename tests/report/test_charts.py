import math
import re
from xml.etree import ElementTree

from hypothesis import example, given, settings
from hypothesis import strategies as st

from nemo_distill.report.charts import MOST_POINTS, Chart, Line, draw, thin


def test_thinning_keeps_spikes_both_ways():
    points = [(step, {31_337: 50.0, 77_777: -4.0}.get(step, 1.0)) for step in range(100_000)]
    thinned = thin(points)
    assert len(thinned) <= MOST_POINTS
    assert (min(bucket[1] for bucket in thinned), max(bucket[3] for bucket in thinned)) == (-4.0, 50.0)
    assert 'class="band"' in draw(Chart("", [Line("", points, "")]))


def test_a_value_that_is_not_finite_breaks_the_line_and_is_marked():
    svg = ElementTree.fromstring(draw(Chart("", [Line("a", [(1, 1.0), (2, math.nan), (3, 2.0)], "")]))).find("svg")
    assert len(svg.findall("g/path")) == 2
    assert svg.find("g/text/title").text == "a, step 2: nan"


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.lists(st.floats(), min_size=1, max_size=4), st.booleans(), st.booleans())
@example([0.0, 0.0], False, False)
@example([1.0, 1.0], True, False)
@example([2.5, 2.5 + 1e-15], False, False)
@example([1e-299, 9e299], False, False)
@example([-5e-324, 0.0], False, False)
@example([math.nan, math.inf], False, True)
def test_any_values_stay_inside_the_frame(values, is_share, from_zero):
    figure = draw(Chart("", [Line("", list(enumerate(values)), "")], is_share, from_zero))
    svg = ElementTree.fromstring(figure).find("svg")
    heights = [float(y) for path in svg.findall("g/path") for y in re.findall(r",([^ h]+)", path.get("d"))]
    assert all(0 <= height <= 190 for height in heights)
    assert len(heights) + len(svg.findall("g/text")) == len(values)
    ticks = [text.text for text in svg.findall("text[@class='value']")]
    assert 2 <= len(ticks) == len(set(ticks)) <= 8
