import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect
from support import planted

import fewbits as fb
from fewbits.reports.sequence import top_passages

WORDS = np.array(["the ", "cat ", "sat ", "on ", "a ", "mat.\n"])
TEXT = "".join(np.random.default_rng(0).choice(WORDS, 7000))[:24_000]
GIBBERISH = "ttQaccZm.oeXsnn" * 5
# The contrast between the text and the fully shaded background of the element, as WCAG defines it.
CONTRAST = """element => {
  const context = document.createElement("canvas").getContext("2d");
  const luminance = (colour) => {
    context.fillStyle = colour;
    context.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const style = getComputedStyle(element);
  const ratio = luminance(style.color) / luminance(style.backgroundColor);
  return Math.max(ratio, 1 / ratio);
}"""


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320


@pytest.fixture(scope="module")
def text_page(tmp_path_factory):
    model = fb.RNN(width=16, context=16, max_epochs=3, random_state=0).fit(TEXT)
    return fb.report(model, TEXT[:20_000] + GIBBERISH + TEXT[20_000:], tmp_path_factory.mktemp("text")).as_uri()


def test_gibberish_far_into_a_text_leads_the_page(page, text_page):
    page.goto(text_page)
    first = page.locator(".passage").first
    assert "".join(first.locator("[data-nats]").all_text_contents())[8:-8] in GIBBERISH
    start, line = (int(n.replace(",", "")) for n in re.findall(r"(?:character|line) ([\d,]*\d)", first.inner_text()))
    assert abs(start - 20_000) < 20 and abs(line - TEXT.count("\n", 0, 20_000)) <= 1
    means = [float(text.split()[1]) for text in page.locator("#passages b").all_inner_texts()]
    assert means == sorted(means, reverse=True) and "A nat is 1.44 bits" in page.inner_text("main")
    assert_fits_a_phone(page)


def test_shading_is_legible_in_the_dark_and_in_print_and_values_need_no_mouse(page, text_page):
    page.goto(text_page)
    strongest = page.locator("[data-nats]").first
    strongest.evaluate("e => e.style.setProperty('--a', '100%')")
    for scheme, media in ("dark", "screen"), ("light", "screen"), ("dark", "print"):
        page.emulate_media(color_scheme=scheme, media=media)
        assert strongest.evaluate(CONTRAST) >= 4.5
    assert strongest.evaluate("e => getComputedStyle(e).printColorAdjust") == "exact"
    page.emulate_media(media="screen")
    bar = np.asarray(Image.open(io.BytesIO(page.locator(".bar").first.screenshot())).convert("L"))
    assert bar[6, 10] < bar[6, -10]  # in the dark, more surprise is brighter, and the legend shows that
    touch = page.context.browser.new_page(has_touch=True)
    touch.goto(text_page)
    span = touch.locator("[data-nats]").nth(1)
    span.tap()
    expect(touch.locator("#reading")).to_contain_text(f"{span.get_attribute('data-nats')} nats")
    for key in "Tab", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    expect(page.locator("#reading")).to_have_text(touch.inner_text("#reading"))


@given(st.lists(st.lists(st.integers(1, 9), max_size=12), min_size=1, max_size=4))
def test_top_passages_are_the_best_that_do_not_overlap(items):
    left = [(n, start) for n, item in enumerate(items) if item for start in range(max(1, len(item) - 2))]
    for n, start in top_passages([np.array(item, float) for item in items], 3, 99):
        assert (n, start) == max(left, key=lambda place: sum(items[place[0]][place[1] : place[1] + 3]))
        left = [(m, other) for m, other in left if m != n or abs(other - start) >= 3]
    assert not left


def test_blank_images_are_listed_and_pixels_have_rows_and_columns(page, tmp_path):
    images = np.random.default_rng(0).random((1200, 8, 10)) < 0.3
    images[:, 2, 7] = False
    model, shown = fb.BayesNet({}, random_state=0).fit(images[200:]), images[:200].copy()
    shown[100:120] = False
    shown[33] = True
    page.goto(fb.report(model, shown, tmp_path).as_uri())
    listed = page.inner_text("#too-likely .flagged").partition(":")[2]
    assert set(range(100, 120)) <= set(map(int, re.findall(r"\d+", listed)))
    assert int(page.inner_text("#n-flagged")) == np.sum(model.p_values(shown) <= 0.05)
    first = page.locator("#oddest figure").first
    assert first.locator("figcaption").inner_text().splitlines()[1].startswith("row 2, column 7 is 1:")
    assert "Image 33" in first.inner_text() and "0 nats" in page.inner_text(".scale")
    assert_fits_a_phone(page)
    assert first.locator("img").last.bounding_box()["height"] > 90
    page.goto(fb.report(model.fit(images[:30]), shown, tmp_path).as_uri())
    expect(page.locator("#cannot-flag")).to_contain_text("too little data")


def test_a_rows_most_surprising_values_are_named_and_whole_on_a_phone(page, tmp_path):
    names = [f"the_long_name_of_the_measurement_number_{n}" for n in range(4)]
    rows = pd.DataFrame(np.random.default_rng(0).integers(2, size=(400, 4)), columns=names)
    model = fb.BayesNet(n_values=3, random_state=0).fit(rows)
    rows.iloc[77, 2] = 2
    page.goto(fb.report(model, rows, tmp_path).as_uri())
    assert_fits_a_phone(page)
    assert page.inner_text("#oddest td") == "77" and page.inner_text("#oddest .value").startswith(f"{names[2]} = 2")
    assert page.locator("#unlikely").evaluate("card => card.scrollWidth <= card.clientWidth")


def test_the_dictionary_page_names_its_worst_row_and_says_why_learning_stopped(page, tmp_path):
    X = planted(600)[0]
    cut_short, settled = fb.KSVD(48, 3, max_iter=2).fit(X), fb.KMeans(2, random_state=0).fit(X[:20])
    X[577] = np.random.default_rng(0).normal(0, 5, X.shape[1])
    page.goto(fb.report(cut_short, X, tmp_path).as_uri())
    expect(page.locator("#stopped")).to_contain_text("limit of 2 iterations")
    expect(page.locator("#worst figcaption").first).to_contain_text("Row 577")
    assert_fits_a_phone(page)
    page.goto(fb.report(settled, X, tmp_path).as_uri())
    expect(page.locator("#stopped")).to_have_count(0)
