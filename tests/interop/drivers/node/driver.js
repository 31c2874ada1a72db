// KafkaJS, behind the contract in ../README.md.

const readline = require('node:readline')
const { CompressionCodecs, CompressionTypes, Kafka, logLevel } = require('kafkajs')
const snappy = require('kafkajs-snappy')
const { connection } = require('./login')
const { runMember } = require('./member')
const { answer } = require('./requests')

CompressionCodecs[CompressionTypes.Snappy] = snappy

const [bootstrap, options] = process.argv.slice(2)
const print = (line) => console.log(JSON.stringify(line))

function client(clientId, login) {
  // The default logger writes to standard output, which is for responses.
  const logCreator = () => ({ log }) => console.error('kafkajs:', JSON.stringify(log))
  return new Kafka({ clientId, ...connection(bootstrap, login), logLevel: logLevel.WARN, logCreator })
}

async function serve() {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    try {
      const request = JSON.parse(line)
      print({ ok: (await answer(client('kafkajs', request.login), request)) ?? null })
    } catch (error) {
      print({ error: [error, ...(error.errors ?? [])].join('; ') })
    }
  }
}

if (options) {
  const parsed = JSON.parse(options)
  runMember(client(parsed.client, parsed.login), parsed, print)
} else {
  serve()
}
