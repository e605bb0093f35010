// search.js gives each feature the words that it fires on, the tokens that it promotes, and the text round its peaks.
const fold = (text) => visible(text).trim().toLowerCase().replace(/\s+/g, " ");

// [rank, reason], where a lower rank is better; or nothing, if the feature does not match.
function matchPhrase(feature, query) {
  const [fires, promotes, snippets] = feature.folded;
  if (fold(feature.label ?? "").includes(query)) return [1, "its label"];
  if (fires.includes(query)) return [2 + fires.indexOf(query), `fires on “${query}”`];
  if (promotes.includes(query)) return [5.5 + promotes.indexOf(query), `promotes “${query}”`];
  const longer = fires.findIndex((word) => word.includes(query));
  if (longer >= 0) return [100 + longer, `fires on “${fires[longer]}”`];
  const near = snippets.filter((snippet) => snippet.includes(query));
  if (near.length) return [300 - near.length, `fires in “${near[0]}”`];
}

function match(feature, query) {
  if (query.replace(/^#/, "") === String(feature.number)) return [0, "its number"];
  if (/^#\d+$/.test(query)) return;
  feature.folded ??= (feature.entry ?? [...feature.title, []]).map((texts) => texts.map(fold));
  const whole = matchPhrase(feature, query);
  if (whole || !query.includes(" ")) return whole;
  const parts = query.split(" ").map((word) => matchPhrase(feature, word));
  if (parts.every(Boolean)) return [300 + parts.reduce((sum, [rank]) => sum + rank, 0), parts.map(([, reason]) => reason).join("; ")];
}
