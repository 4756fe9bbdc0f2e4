// Derives a key for each password concurrently, and prints the keys and the times as JSON.
// Usage: node pbkdf2.js ALGORITHM SALT ITERATIONS KEY_SIZE PASSWORD...
const pbkdf2 = require("util").promisify(require("crypto").pbkdf2);

const [algorithm, salt, iterations, keySize, ...passwords] = process.argv.slice(2);

function deriveKeys(iterationCount) {
  const deriveKey = (password) => pbkdf2(password, salt, iterationCount, Number(keySize), algorithm);
  return Promise.all(passwords.map(deriveKey));
}

async function main() {
  await deriveKeys(100); // This warm-up starts the pool's threads.
  const cpuBefore = process.cpuUsage();
  const startTime = process.hrtime.bigint();
  const keys = await deriveKeys(Number(iterations));
  const wall = Number(process.hrtime.bigint() - startTime) / 1e9;
  const { user, system } = process.cpuUsage(cpuBefore);
  const cpu = (user + system) / 1e6;
  console.log(JSON.stringify({ wall, cpu, keys: Buffer.concat(keys).toString("hex") }));
}

main();
