// The address holds all that a page shows, as in #feature-7&q=ship&sort=rare, so Back and reloading keep it.
function address() {
  const state = new URLSearchParams(location.hash.slice(1));
  const feature = [...state.keys()].find((key) => key.startsWith("feature-"));
  return { feature: feature?.slice("feature-".length), q: state.get("q") ?? "", sort: state.get("sort") ?? "", run: state.get("run") ?? "" };
}

function hashFor(changes) {
  const { feature, ...rest } = { ...address(), ...changes };
  const options = new URLSearchParams(Object.entries(rest).filter(([, value]) => value)).toString();
  return "#" + [feature === undefined ? "" : "feature-" + feature, options].filter(Boolean).join("&");
}

// Runs show() now and whenever the address changes. Each control writes its value to the address.
function followAddress(controls, show) {
  function restore() {
    for (const [key, control] of Object.entries(controls)) {
      control.value = address()[key];
      if (control.selectedIndex < 0) control.selectedIndex = 0;
    }
    show();
  }
  for (const [key, control] of Object.entries(controls)) {
    control.oninput = () => {
      history.replaceState(null, "", hashFor({ [key]: control.value }));
      show();
    };
  }
  addEventListener("hashchange", restore);
  addEventListener("pageshow", restore);
  restore();
}

// Each run's labels.js calls this. The labels go by the dictionary that they were written for.
const labels = {};
function labelled(dictionary, texts) {
  labels[dictionary] = texts;
}
