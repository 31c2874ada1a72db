// A consumer in a group. KafkaJS has one assignor, an eager round robin, which stands in for `range`.

async function runMember(kafka, { group, topics }, print) {
  const consumer = kafka.consumer({
    groupId: group,
    heartbeatInterval: 200,
    // It sends heartbeats only between fetches.
    maxWaitTimeInMs: 200,
  })

  // KafkaJS reports only each new assignment, whole.
  let owned = {}
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    print({ event: 'revoked', partitions: owned })
    owned = payload.memberAssignment
    print({ event: 'assigned', partitions: owned })
  })
  consumer.on(consumer.events.CRASH, ({ payload }) => {
    if (!payload.restart) process.exit(1)
  })
  process.on('SIGTERM', async () => {
    await consumer.disconnect()
    process.exit(0)
  })

  await consumer.connect()
  await consumer.subscribe({ topics, fromBeginning: true })
  await consumer.run({
    eachMessage: async ({ topic, partition, message }) =>
      print({
        event: 'record',
        topic,
        partition,
        offset: Number(message.offset),
        key: message.key?.toString() ?? null,
        value: message.value?.toString() ?? null,
      }),
  })
}

module.exports = { runMember }
