const [filters, list, panel, count] = ["filters", "list", "episode", "count"].map((id) => document.getElementById(id));
const rows = [...list.children];
const LISTS = ["statuses", "flags", "masks"];

// Each episode's HTML, already escaped, in the order of the rows.
const packed = Uint8Array.from(atob(document.getElementById("details").textContent), (char) => char.charCodeAt(0));
const details = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();

function show(row) {
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  row?.setAttribute("aria-current", "true");
  panel.innerHTML = row ? details[rows.indexOf(row)] : "<p class='note'>No episode matches.</p>";
  panel.scrollTop = 0;
}

function matches(row, { name, value }) {
  return !value || (LISTS.includes(name) ? row.dataset[name].split(" ").includes(value) : row.dataset[name] === value);
}

function applyFilters() {
  const selects = [...filters.querySelectorAll("select")];
  for (const row of rows) row.hidden = !selects.every((select) => matches(row, select));
  const shown = rows.filter((row) => !row.hidden);
  count.textContent = `${shown.length} of ${rows.length}`;
  list.scrollTop = 0;
  show(shown[0]);
}

filters.addEventListener("change", applyFilters);
for (const row of rows) row.addEventListener("click", () => show(row));
list.addEventListener("keydown", (event) => {
  const shown = rows.filter((row) => !row.hidden);
  const next = shown[shown.indexOf(event.target) + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  next.focus();
  show(next);
});
applyFilters();
