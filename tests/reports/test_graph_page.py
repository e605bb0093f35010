import pytest
from support import AWKWARD, random_transcoders

from fewbits.lm.analysis.trace.tracing import attribution_graph
from fewbits.lm.models.load import language_model

LABEL = "<img src=x onerror=window.hacked=1>"
INNER = "#grid .node:is(.feature, .error)"


def feature_page(layer, feature):
    example = {"tokens": ["one ", AWKWARD, f" {layer}/{feature}"], "activations": [0, 1, 2], "peak": 2}
    return {"peak": 2, "tokens": ["one"], "promotes": [["</script>", 1]], "strongest": [example]} if layer else None


@pytest.fixture(scope="module")
def graph(tiny_model):
    model, titles = language_model(tiny_model), [dict.fromkeys(range(40), LABEL)] * 3
    prompt = model.tokenizer.prompt("The </script> {{x}} 한국어 value of the")
    return attribution_graph(model, random_transcoders(), prompt, measure=20, titles=titles, feature_page=feature_page)


@pytest.fixture
def opened(graph, page, tmp_path):
    graph.save(tmp_path / "graph.html")
    page.goto((tmp_path / "graph.html").as_uri())
    yield page
    assert page.evaluate("window.hacked") is None


def test_it_opens_small_and_the_slider_prunes_by_influence(opened, graph):
    assert opened.locator(INNER).count() == 18 and opened.locator("#links path").count() >= 18
    assert opened.locator("#measured tr").count() == 20
    opened.locator("#pruning").fill("1")
    leader = graph.nodes.query("kind in ('feature', 'error')").nlargest(1, "influence").iloc[0]
    assert f"layer {leader['layer']}" in opened.locator(INNER).get_attribute("title")
    node, token = (
        opened.locator(INNER).bounding_box(),
        opened.locator(".node.token").nth(leader["position"]).bounding_box(),
    )
    assert node["x"] + node["width"] / 2 == pytest.approx(token["x"] + token["width"] / 2, abs=1)
    assert opened.locator(".likeliest").bounding_box()["y"] < node["y"] < token["y"]
    opened.locator("#pruning").fill("70")
    opened.reload()
    assert opened.locator(INNER).count() == 70


def test_a_node_shows_its_edges_examples_and_measured_effect(opened, graph):
    node = graph.nodes.query("kind == 'feature' and layer > 0").nlargest(1, "influence").iloc[0]
    opened.locator("#measured tr", has_text=f"layer {node['layer']} #{node['feature']},").first.locator(
        "button"
    ).click()
    details, strongest = opened.locator("#details"), max(graph.edges[node.name], key=abs)
    for text in LABEL, f"{node['layer']}/{node['feature']}", f"{abs(strongest):.3g}", "without it", "outputs":
        assert text in details.text_content()
    details.locator("table").last.locator("button").first.click()
    assert f"#{node['feature']}," not in details.locator("p").first.text_content()
    opened.go_back()
    assert f"#{node['feature']}," in details.locator("p").first.text_content()


def test_it_works_by_keyboard(opened):
    opened.locator("#pruning").focus()
    opened.keyboard.press("ArrowRight")
    assert opened.locator(INNER).count() == 19
    for key in "Tab", "ArrowDown", "Enter":
        opened.keyboard.press(key)
    focused = opened.locator(".node:focus")
    assert focused.get_attribute("aria-pressed") == "true" and "logit" not in focused.get_attribute("class")
    opened.keyboard.press("Tab")
    assert opened.locator("#details :focus").text_content() == "Close"
    opened.keyboard.press("Escape")
    assert "Choose a node" in opened.locator("#details").text_content() and focused.count() == 1


def test_it_fits_a_phone_and_a_notebook(opened, graph, tmp_path):
    opened.set_viewport_size({"width": 320, "height": 640})
    opened.reload()
    assert 0 < opened.locator(".likeliest").bounding_box()["x"] < 320
    opened.locator(INNER).first.click()
    assert opened.evaluate("document.documentElement.scrollWidth") == 320
    assert 0 < opened.locator("#details h3").bounding_box()["y"] < 640
    (tmp_path / "notebook.html").write_text(graph._repr_html_(), "utf-8")
    opened.goto((tmp_path / "notebook.html").as_uri())
    frame = opened.frame_locator("iframe")
    frame.locator(".likeliest").click()
    assert "inputs" in frame.locator("#details").text_content()
