// Keeps the node page current. It fetches the page again, changes only what differs, and withdraws
// the values when no answer has confirmed them for too long.
(() => {
  "use strict";
  const PAUSE = 2000, TIMEOUT = 8000, LIFETIME = 10000;
  const PARTS = ["facts", "summary", "cards", "sources"];
  const part = (id, page = document) => page.getElementById(id);
  const root = document.documentElement, notice = part("stale");

  // The steady clock stands still while a laptop sleeps, and the wall clock can be set back.
  const now = () => [performance.now(), Date.now()];
  const age = since => Math.max(...now().map((time, index) => time - since[index]));

  // When the last answer was asked for, since it may have been slow to arrive.
  let confirmed = [0, Date.now() - performance.now()];
  let failure = "", request, pollTimer, expiryTimer, lastFocus;

  // Hidden parts keep their size, and so the scroll position and the selection stay.
  function withdraw(element) {
    if (element.contains(document.activeElement)) lastFocus = document.activeElement;
    element.style.visibility = "hidden";
    element.classList.add("withdrawn");
  }

  function checkAge() {
    clearTimeout(expiryTimer);
    const left = LIFETIME - age(confirmed);
    if (left > 0) {
      expiryTimer = setTimeout(checkAge, Math.min(left, 1000));  // no event tells of a sleep
      return;
    }
    PARTS.forEach(id => withdraw(part(id)));
    const since = new Date(confirmed[1]).toISOString().replace("T", " ").slice(0, 19);
    const text = `No values: the agent has not answered since ${since} UTC${failure}. This page ` +
      `keeps asking. If this lasts, check that the agent runs on ${root.dataset.node}.`;
    if (notice.textContent !== text) notice.textContent = text;
    notice.classList.add("shown");
    document.title = `no answer · ${root.dataset.node} · gpuwarden`;
  }

  // Siblings are matched by this name, and by their order among those that share it.
  function named(parent) {
    const counts = new Map();
    return new Map([...parent.childNodes].map(node => {
      const name = `${node.nodeName} ${node.dataset?.key ?? (node.id || node.classList?.[0])}`;
      counts.set(name, (counts.get(name) ?? 0) + 1);
      return [`${counts.get(name)} ${name}`, node];
    }));
  }

  // Moving a node would take its selection and its focus.
  function isInUse(node) {
    const {anchorNode, focusNode} = getSelection();
    return [anchorNode, focusNode, document.activeElement].some(each => node.contains(each));
  }

  // Replaces only the middle that differs, so that a selection before or after it stays.
  function updateText(node, text) {
    const old = node.data, shortest = Math.min(old.length, text.length);
    if (old === text) return;
    let start = 0, end = 0;
    while (start < shortest && old[start] === text[start]) start++;
    while (start + end < shortest && old.at(-1 - end) === text.at(-1 - end)) end++;
    node.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
  }

  function update(node, fresh) {
    if (node.nodeType === Node.TEXT_NODE) return updateText(node, fresh.data);
    for (const name of node.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    }
    for (const {name, value} of fresh.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    const present = named(node), wanted = named(fresh);
    for (const [name, child] of present) if (!wanted.has(name)) child.remove();
    let next = node.firstChild;
    for (const [name, freshChild] of wanted) {
      const child = present.get(name);
      if (child) update(child, freshChild);
      if (child && (child === next || isInUse(child))) next = child.nextSibling;
      else node.insertBefore(child ?? freshChild, next);
    }
  }

  function show(fresh) {
    for (const id of PARTS) {
      // An agent that starts or stalls lists no GPU. Their cards wait for them, without values.
      if (id === "cards" && !part(id, fresh).firstChild) withdraw(part(id));
      else update(part(id), part(id, fresh));
    }
    root.dataset.node = fresh.documentElement.dataset.node;
    document.title = fresh.title;
    notice.classList.remove("shown");
    notice.textContent = "";
    if (document.activeElement === document.body) lastFocus?.focus({preventScroll: true});
    lastFocus = null;
  }

  async function ask(signal) {
    // Unlike location.href, this has no password, with which fetch would refuse it.
    const url = location.origin + location.pathname + location.search;
    const reply = await fetch(url, {signal, cache: "no-store"});
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (reply.ok && fresh.documentElement.dataset.build) return fresh;
    failure = reply.ok ? " (another page answers in its place)" : ` (HTTP status ${reply.status})`;
  }

  async function poll() {
    stop();
    checkAge();
    const own = request = new AbortController(), asked = now();
    pollTimer = setTimeout(() => own.abort(), TIMEOUT);
    failure = "";
    const fresh = await ask(own.signal).catch(() => null);
    if (request !== own) return;
    clearTimeout(pollTimer);
    pollTimer = setTimeout(poll, PAUSE);
    if (fresh && fresh.documentElement.dataset.build !== root.dataset.build) {
      location.reload();  // the agent was upgraded, and this script may not fit its page
    } else if (fresh && age(asked) < LIFETIME) {
      show(fresh);
      confirmed = asked;
    }
    checkAge();
  }

  function stop() {
    clearTimeout(pollTimer);
    request?.abort();
    request = null;
  }

  // Timers run late or not at all in a background tab and in the back-forward cache.
  addEventListener("pagehide", stop);
  addEventListener("pageshow", event => event.persisted && poll());
  addEventListener("online", poll);
  document.addEventListener("resume", poll);
  document.addEventListener("visibilitychange", () => document.hidden || poll());

  part("metrics").removeAttribute("target");
  root.classList.add("live");
  notice.textContent = "";
  pollTimer = setTimeout(poll, PAUSE);
  checkAge();
})();
