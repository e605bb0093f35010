from playwright.sync_api import expect

from fewbits.reports.features import read_feature, write_report


def test_search_sort_and_a_features_page(page, run):
    page.goto(run.report.as_uri())
    expect(page.locator("#overview svg")).to_have_count(2)
    page.select_option("#sort", "common")
    commonest = max(range(200), key=lambda feature: read_feature(run.folder, feature)["count"])
    expect(page.locator("#list .number").first).to_have_text(str(commonest))

    page.fill("#search", "OBJECT")
    holders = [
        f for f in range(200) if any("object" in token.lower() for token in read_feature(run.folder, f)["tokens"])
    ]
    assert sorted(map(int, page.locator("#list .number").all_inner_texts())) == holders
    page.locator("#list .row").first.click()
    feature = int(page.url.rpartition("#feature-")[2])
    page.reload()
    expect(page.locator(".peak").first).to_have_text(run.examples(feature)[0].token.replace("\n", "↵"))
    expect(page.locator(".promotes .effect")).to_have_count(10)
    page.locator(".nearest .row").first.click()
    expect(page.locator("#feature p a")).to_have_text(f"Feature {read_feature(run.folder, feature)['nearest'][0][0]}")


def test_awkward_tokens_stay_text(page, run):
    feature = next(f for f in range(200) if any("</script>" in e.text and "한" in e.text for e in run.examples(f)))
    page.goto(f"{run.report.as_uri()}#feature-{feature}")
    expect(page.locator("#feature")).to_contain_text("</script>")
    expect(page.locator("#feature")).to_contain_text("한")
    expect(page.locator("#feature")).not_to_contain_text("\ufffd")
    page.fill("#search", "{{x}}")
    expect(page.locator("#list a")).to_have_count(sum("{{x}}" in run.page(f)["tokens"] for f in range(200)))
    assert page.evaluate("window.hacked") is None


def test_silent_and_rare_features_say_so(page, run, tmp_path):
    usual = read_feature(run.folder, 0) | {"weaker": [[], [], []], "nearest": []}
    silent = usual | {"count": 0, "peak": 0, "tokens": [], "strongest": [], "histogram": [0] * 24}
    rare = usual | {"strongest": usual["strongest"][:2]}
    write_report(tmp_path, run.settings, run.metrics, run.dictionary.history_, enumerate([silent, rare]))
    for feature, message in enumerate(["never fires", "only 2 passages"]):
        page.goto(f"{(tmp_path / 'index.html').as_uri()}#feature-{feature}")
        expect(page.locator("#feature")).to_contain_text(message)
