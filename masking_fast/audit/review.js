// The report's review panel. Users' text reaches the page through textContent alone.
"use strict";
const { key, classes, rows, earlier } = JSON.parse(document.getElementById("rows").textContent);
const part = (name) => document.getElementById(name);
const KEYS = "1234567890";
const cards = [...part("cards").children];
let answers = {}; // a class number for each place in `rows` that has been checked
let choices = [];

// Another tab may have added answers, so each change starts from what is stored.
function remember(change) {
  try {
    answers = JSON.parse(localStorage.getItem(key)) ?? {};
    change();
    localStorage.setItem(key, JSON.stringify(answers));
  } catch {
    change();
    part("volatile").hidden = false;
  }
}

function button(text, onclick) {
  return Object.assign(document.createElement("button"), { type: "button", textContent: text, onclick });
}

function choicesFor(row, typed) {
  const all = [...classes.keys()];
  if (classes.length <= KEYS.length) return all;
  if (!typed) return [...new Set([row.given, row.suggested, answers[at] ?? row.given])];
  const place = classes.map((name) => name.toLowerCase().indexOf(typed));
  const matches = all.filter((number) => place[number] >= 0);
  return matches.sort((a, b) => place[a] - place[b] || classes[a].length - classes[b].length).slice(0, KEYS.length);
}

function show() {
  const row = rows[at];
  choices = choicesFor(row, part("search").value.trim().toLowerCase());
  part("choices").replaceChildren(
    ...choices.map((number, place) => {
      const choice = button(classes[number], () => answer(number));
      choice.dataset.key = KEYS[place];
      choice.classList.toggle("given", number === row.given);
      choice.setAttribute("aria-pressed", number === answers[at]);
      return choice;
    }),
  );
  rows.forEach(({ given }, place) => {
    cards[place].hidden = place !== at;
    dots[place].className = place in answers ? (answers[place] === given ? "kept" : "changed") : "";
    dots[place].setAttribute("aria-current", place === at);
  });
  const done = Object.keys(answers).length;
  const changed = rows.filter(({ given }, place) => (answers[place] ?? given) !== given).length;
  part("progress").textContent = `Row ${at + 1} of ${rows.length}. ${done} checked, ${changed} changed.`;
  part("save").disabled = !done;
}

function go(place) {
  at = Math.min(Math.max(place, 0), rows.length - 1);
  part("search").value = "";
  document.activeElement.blur(); // so that Enter keeps the label, and does not press a button again
  show();
}

function answer(number) {
  remember(() => (answers[at] = number));
  go(at + 1);
}

function clear() {
  remember(() => delete answers[at]);
  show();
}

function save() {
  // A spreadsheet would run a name that starts like a formula. Reading the table drops the apostrophe.
  const cell = (text) => `"${/^[=+\-@\t\r']/.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const checked = [...earlier, ...Object.entries(answers).map(([place, number]) => [rows[place].name, number])];
  const lines = checked.map(([name, number]) => `${cell(name)},${cell(classes[number])}\n`);
  const href = URL.createObjectURL(new Blob(["sample,true\n", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "checked.csv" }).click();
}

function actionOf({ key: pressed, target }) {
  if (target === part("search")) {
    return { Enter: () => choices.length && answer(choices[0]), Escape: () => go(at) }[pressed];
  }
  if (pressed === "Enter" && target.tagName === "BUTTON") return undefined;
  if (KEYS.indexOf(pressed) in choices) return () => answer(choices[KEYS.indexOf(pressed)]);
  return {
    Enter: () => answer(rows[at].given),
    ArrowLeft: () => go(at - 1),
    ArrowRight: () => go(at + 1),
    Backspace: clear,
    "/": () => part("search").focus(),
  }[pressed];
}

document.addEventListener("keydown", (event) => {
  const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : actionOf(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action(); // A key that is held down checks one row.
});
const dots = rows.map((row, place) => Object.assign(button("", () => go(place)), { title: row.name, tabIndex: -1 }));
part("dots").replaceChildren(...dots);
part("search").hidden = classes.length <= KEYS.length;
part("search").oninput = show;
part("back").onclick = () => go(at - 1);
part("skip").onclick = () => go(at + 1);
part("clear").onclick = clear;
part("save").onclick = save;
remember(() => {});
let at = Math.max(rows.findIndex((_, place) => !(place in answers)), 0);
part("review").hidden = false;
show();
