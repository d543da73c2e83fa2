const form = document.querySelector("form");

function filter() {
  const chosen = [...form.querySelectorAll("select")].filter((menu) => menu.value);
  const words = form.elements.words.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const item of document.querySelectorAll("[data-item]")) {
    let shown = chosen.every((menu) => (item.dataset[menu.name] ?? menu.value) === menu.value);
    if (shown && words.length && item.cells) {
      const text = [...item.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
      shown = words.every((word) => text.includes(word));
    }
    item.classList.toggle("hidden", !shown);
  }
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
