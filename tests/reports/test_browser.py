"""The feature browser, the sweep's page and an explanation, opened from disk."""

import re
import shutil

import pytest
from playwright.sync_api import expect
from support import TEXTS

import fewbits as fb
from fewbits.reports.features import write_report
from fewbits.reports.labels import write_script

HOSTILE = "</script><img src=x onerror=window.hacked=1> =1+1"
CONTRAST = """(node) => {
  const pixel = document.createElement("canvas").getContext("2d");
  const luminance = (...colours) => {
    for (const colour of colours) { pixel.fillStyle = colour; pixel.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const style = getComputedStyle(node), card = getComputedStyle(node.closest(".card")).backgroundColor;
  const pair = [luminance(style.color), luminance(card, style.backgroundColor)];
  return Math.max(...pair) / Math.min(...pair);
}"""


@pytest.fixture(scope="module")
def sweep(tiny_model, tmp_path_factory):
    options = {"n_components": [32, 400], "k": 6, "context": 32, "max_epochs": 5, "verbose": False}
    sweep = fb.features(tiny_model, TEXTS, tmp_path_factory.mktemp("sweep"), **options)
    sweep.runs[1].label(311, "zebra " + HOSTILE)
    return sweep


def numbers(page):
    return [int(text) for text in page.locator("#list .number").all_inner_texts()]


def search(page, query):
    page.fill("#search", query)
    expect(page.locator("#found")).to_have_text(re.compile(r"found$"))
    return page.evaluate("listed.map((feature) => feature.number)")  # only the rows in view exist


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_sorting_and_a_features_page(page, run):
    page.goto(run.report.as_uri())
    expect(page.locator("#overview svg")).to_have_count(2)
    expect(page.locator("#overview")).to_contain_text("an untrained dictionary")
    page.select_option("#sort", "common")
    feature = max(range(200), key=lambda feature: run.page(feature)["count"])
    assert numbers(page)[0] == feature
    page.locator("#list .row").first.click()
    page.reload()
    example, facts = run.examples(feature)[0], run.page(feature)
    expect(page.locator(".peak").first).to_have_text(example.token.replace("\n", "↵"))
    expect(page.locator(".example footer").first).to_have_text(str(example.source))
    expect(page.locator("#feature")).to_contain_text(f"{round(100 * facts['explained'])}% of its held-out")
    expect(page.locator(".promotes .effect")).to_have_count(10)
    expect(page.locator(".nearest")).to_contain_text("cosine")
    page.locator(".nearest .row").first.click()
    expect(page.locator("#feature p a")).to_have_text(f"Feature {facts['nearest'][0][0]}")


def test_search_finds_words_phrases_promoted_tokens_numbers_and_labels(page, sweep):
    run = sweep.runs[1]
    page.goto(run.report.as_uri())
    assert search(page, "274")[0] == 274
    assert search(page, "Zebra") == [311]
    expect(page.locator("#list .reason")).to_have_text("its label")
    word, feature = next(
        (match[0], feature)
        for feature in range(400)
        for example in run.examples(feature, 1)
        if example.token.isalpha() and example.peak > 6
        if (match := re.search(r"\w+$", "".join(example.tokens[example.peak - 6 : example.peak + 1])))
        if len(match[0]) > len(example.token) + 4
    )
    assert feature in search(page, word)
    example = next(e for e in run.examples(5) if e.peak > 5 and " " in "".join(e.tokens[e.peak - 5 : e.peak]).strip())
    assert 5 in search(page, "".join(example.tokens[example.peak - 5 : example.peak + 1]).replace("\n", "↵"))
    promoted = max((token for token, _ in run.page(9)["promotes"][:3]), key=len)
    assert 9 in search(page, promoted)
    assert any("promotes" in reason for reason in page.evaluate("listed.map((feature) => feature.match[1])"))
    assert page.evaluate("window.hacked") is None


def test_back_and_reloading_keep_the_state(page, sweep):
    page.goto(sweep.report.as_uri())
    page.select_option("#run", "m400")
    page.fill("#search", "zebra")
    page.locator("#features a").click()
    expect(page.locator("nav")).to_contain_text("m400")
    expect(page.locator("h1 .label")).to_have_text("zebra " + HOSTILE)
    page.select_option("#sort", "rare")
    listed = search(page, "object")
    page.get_by_text("All runs").click()
    expect(page.locator("#features th").first).to_contain_text("m32")
    for restore in page.go_back, page.reload:
        restore()
        expect(page.locator("#sort")).to_have_value("rare")
        expect(page.locator("#search")).to_have_value("object")
        expect(page.locator("#found")).to_have_text(f"{len(listed)} found")
        assert page.evaluate("listed.map((feature) => feature.number)") == listed
        shown = numbers(page)  # the list scrolls to the open feature
        assert shown == listed[listed.index(shown[0]) :][: len(shown)]
    page.go_back()
    expect(page.locator("#run")).to_have_value("m400")
    expect(page.locator("#features a")).to_have_count(1)
    assert page.evaluate("window.hacked") is None


def test_the_sweeps_list_is_whole(page, sweep):
    page.goto(sweep.report.as_uri() + "#run=m400")
    page.locator("#more").dispatch_event("click")
    expect(page.locator("#features a")).to_have_count(sum(sweep.runs[1].page(f)["count"] > 0 for f in range(400)))


def test_the_keyboard_reaches_far_rows_the_page_and_its_values(page, sweep):
    run = sweep.runs[1]
    page.goto(run.report.as_uri())
    page.locator("#list .row").first.focus()
    for key in ["PageDown"] * 12 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#list [aria-current]")).to_be_in_viewport()
    feature = int(page.locator("#list [aria-current] .number").inner_text())
    assert feature > 150
    expect(page.locator("#feature p a")).to_have_text(f"Feature {feature}")
    for key in "Tab", "Tab", "ArrowRight":
        page.keyboard.press(key)
    expect(page.locator("output").first).to_contain_text(f"{run.examples(feature)[0].activation:.2g}"[:1])
    page.locator(".peak").nth(1).click()
    expect(page.locator("output").nth(1)).to_contain_text(run.examples(feature)[1].token.strip())
    first, second, *_ = search(page, "e")
    page.keyboard.press("Enter")
    expect(page.locator("#feature p a")).to_have_text(f"Feature {first}")
    page.keyboard.press("j")
    expect(page.locator("#feature p a")).to_have_text(f"Feature {second}")
    expect(page.locator("#search")).to_have_value("e")
    page.goto(run.report.as_uri() + "#feature-399")
    expect(page.locator("#list [aria-current]")).to_be_in_viewport()


def test_a_missing_feature_or_a_damaged_file_is_named(page, run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    (folder / "features/1.js").write_bytes((folder / "features/1.js").read_bytes()[:5000])
    page.add_init_script("addEventListener('error', (event) => event.preventDefault())")
    for feature, message in (99999, "no page for feature 99999"), (70, "features/1.js is missing or damaged"):
        page.goto(f"{(folder / 'index.html').as_uri()}#feature-{feature}")
        expect(page.get_by_role("alert")).to_contain_text(message)


@pytest.mark.parametrize(("width", "height"), [(320, 640), (667, 375)])
def test_small_screens_in_dark_mode(page, sweep, width, height, tmp_path):
    page.set_viewport_size({"width": width, "height": height})
    page.emulate_media(color_scheme="dark")
    run = sweep.runs[1]
    for address in sweep.report, run.explain("The value of the").save(tmp_path / "why.html"), run.report:
        page.goto(address.as_uri())
        assert fits(page)
    assert page.locator("#scroller").bounding_box()["height"] >= 150
    page.locator("#list .row").first.click()
    expect(page.locator("#feature h1")).to_be_in_viewport()
    assert fits(page) and page.locator(".peak").first.evaluate(CONTRAST) >= 4.5


def test_an_explanation_stands_alone(page, layers, tmp_path):
    why = layers.explain(f"The {HOSTILE} of", " object", " the")
    page.on("request", lambda request: request.url.endswith("why.html") or pytest.fail(request.url))
    page.goto(why.save(tmp_path / "why.html").as_uri())
    top = next(why.table.itertuples())
    expect(page.locator("#prompt")).to_contain_text(HOSTILE)
    expect(page.locator("summary").first).to_contain_text(f"L{top.layer} #{top.feature}")
    expect(page.locator("summary .measured").first).to_contain_text(f"{abs(top.measured):.2f}")
    expect(page.locator(".peak").first).to_have_text(
        layers.runs[top.layer].examples(top.feature)[0].token.replace("\n", "↵")
    )
    page.set_content(why._repr_html_() + layers._repr_html_() + layers.runs[0]._repr_html_())
    expect(page.frame_locator("iframe").locator("summary")).to_have_count(20)
    assert page.evaluate("window.hacked") is None


def test_awkward_tokens_stay_text(page, run):
    feature = next(f for f in range(200) if any("</script>" in e.text and "한" in e.text for e in run.examples(f)))
    page.goto(f"{run.report.as_uri()}#feature-{feature}")
    expect(page.locator("#feature")).to_contain_text("</script>")
    expect(page.locator("#feature")).to_contain_text("한")
    expect(page.locator("#feature")).not_to_contain_text("\ufffd")
    assert "{{x}}" in run.page(search(page, "{{x}}")[0])["tokens"]
    assert page.evaluate("window.hacked") is None


def test_silent_and_rare_features_say_so(page, run, tmp_path):
    usual = run.page(0) | {"weaker": [[], [], []], "nearest": []}
    silent = usual | {"count": 0, "peak": 0, "title_tokens": [[], []], "strongest": [], "histogram": [0] * 24}
    rare = usual | {"strongest": usual["strongest"][:2]}
    pages = enumerate([silent, rare])
    write_report(tmp_path, run.settings, run.metrics, [], pages, place="", dictionary="", run_name="")
    write_script(tmp_path, "", {})
    for feature, message in enumerate(["never fires", "only 2 passages"]):
        page.goto(f"{(tmp_path / 'index.html').as_uri()}#feature-{feature}")
        expect(page.locator("#feature")).to_contain_text(message)
