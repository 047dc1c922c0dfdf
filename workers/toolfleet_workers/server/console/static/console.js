// Tells the server the reader's time zone, and keeps a page up to date. Every page works without this.
"use strict";

const main = document.querySelector("main");
const stale = document.getElementById("stale");

// Makes `old` look like `fresh`. Elements are kept where they can be, and with them typed text, ticks and focus.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue; // the reader's choice
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const unused = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((node) => [unused.get(keyOf(node))?.shift(), node]);
  for (const nodes of unused.values()) nodes.forEach((node) => node.remove());
  // Moving an element would take its focus, so text moves around the elements.
  let place = old.firstChild;
  for (const [kept, node] of pairs) {
    if (!kept) {
      old.insertBefore(node, place);
      continue;
    }
    while (kept.nodeType === Node.ELEMENT_NODE && place !== kept && place?.nodeType === Node.TEXT_NODE) {
      place = place.nextSibling;
    }
    if (kept === place) place = place.nextSibling;
    else old.insertBefore(kept, place);
    morph(kept, node);
  }
}

function keyOf(node) {
  return `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
}

// A call that leaves its list while it is being looked at stays in its place, and shows what became of it.
function address() {
  const url = new URL(location.href);
  url.searchParams.delete("keep");
  for (const card of main.querySelectorAll("[data-keep]")) url.searchParams.append("keep", card.dataset.keep);
  return url;
}

async function refresh() {
  try {
    const response = await fetch(address(), { redirect: "manual", signal: AbortSignal.timeout(20000) });
    if (response.type === "opaqueredirect") {
      stale.textContent = "Your session has ended, so this page is out of date. Reload it to sign in.";
      return;
    }
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    morph(main, page.querySelector("main"));
    document.title = page.title;
    stale.textContent = "";
  } catch {
    stale.textContent = "This page could not be updated, and may be out of date. Trying again.";
  }
}

async function follow() {
  while (main.dataset.live) {
    await new Promise((resume) => setTimeout(resume, 1000 * main.dataset.live));
    if (document.hidden) await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
    await refresh();
  }
}

const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
if (zone !== document.documentElement.dataset.zone) {
  document.cookie = `toolfleet-zone=${zone}; path=/; max-age=31536000; samesite=lax`;
  // A page that answers a form cannot be fetched again.
  if (main.querySelector("time") && !main.hasAttribute("data-answers-form")) refresh();
}
follow();
