// An Express site with one page, which sorts some items and makes a table of them. Its argument is the port.
// `?drafts=N` makes a request longer, by making the page N more times.

const express = require("express");

function priceOf(number) {
  let price = number;
  for (let turn = 0; turn < 40; turn++) price = (price * 7919 + turn) % 10007;
  return price / 100;
}

// `--cpu-prof` loses the function that calls a built-in with no frame, such as the one that adds two strings.
// So strings are joined here and below.
function item(_, number) {
  return { name: ["item", number].join(" "), shelf: number % 7, price: priceOf(number) };
}

function byPrice(left, right) {
  return left.price - right.price;
}

function isInReach({ shelf }) {
  return shelf < 5;
}

function escaped(text) {
  return text.replaceAll("<", "&lt;");
}

function money(price) {
  return price.toFixed(2);
}

function row({ name, price }) {
  return ["<tr>", escaped(name), money(price)].join("<td>");
}

function checksum(text) {
  let sum = 0;
  for (let index = 0; index < text.length; index++) sum = (sum * 31 + text.charCodeAt(index)) | 0;
  return sum;
}

function byShelf(items) {
  const shelves = new Map();
  for (const { shelf, price } of items) shelves.set(shelf, (shelves.get(shelf) ?? 0) + price);
  return [...shelves];
}

function stock() {
  return Array.from({ length: 200 }, item).filter(isInReach).sort(byPrice);
}

function page() {
  const items = stock();
  const table = items.map(row).join("\n");
  return ["<table>", table, "</table><p>", JSON.stringify(byShelf(items)), " ", checksum(table)].join("");
}

function cart(request, response) {
  for (let drafts = Number(request.query.drafts ?? 0); drafts > 0; drafts--) page();
  response.send(page());
}

// The other threads keep the name that they began with.
process.title = "node site";
const site = express();
site.get("/cart", cart);
// `--cpu-prof` writes its file when the process ends.
site.get("/end", (_request, response) => response.end(() => process.exit()));
site.listen(Number(process.argv[2]), "127.0.0.1");
