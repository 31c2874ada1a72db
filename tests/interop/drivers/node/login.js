// KafkaJS's options for settings that come under librdkafka's names.

const { readFileSync } = require('node:fs')

function connection(bootstrap, login = {}) {
  const file = (key) => login[key] && readFileSync(login[key])
  const [ca, cert, key] = ['ssl.ca.location', 'ssl.certificate.location', 'ssl.key.location'].map(file)
  const mechanism = login['sasl.mechanism']?.toLowerCase()
  return {
    brokers: (login['bootstrap.servers'] ?? bootstrap).split(','),
    ssl: ca && { ca, cert, key },
    sasl: mechanism && { mechanism, username: login['sasl.username'], password: login['sasl.password'] },
    // By default it renews a session 10 s before its end, and so a short one for each request.
    reauthenticationThreshold: 500,
  }
}

module.exports = { connection }
