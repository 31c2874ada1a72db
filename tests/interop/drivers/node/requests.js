// Producing and administering.

const { setTimeout: sleep } = require('node:timers/promises')
const { CompressionTypes, ConfigResourceTypes, Partitioners } = require('kafkajs')

const CODECS = {
  none: CompressionTypes.None,
  gzip: CompressionTypes.GZIP,
  snappy: CompressionTypes.Snappy,
}

const resource = (name) => ({ type: ConfigResourceTypes.TOPIC, name })
const entries = (config) => Object.entries(config).map(([name, value]) => ({ name, value }))

const OPERATIONS = {
  async produce(producer, { topic, codec, records, pause_ms: pauseMs = 0 }) {
    for (const messages of pauseMs ? records.map((record) => [record]) : [records]) {
      await Promise.all([producer.send({ topic, compression: CODECS[codec], messages }), sleep(pauseMs)])
    }
  },
  async topics(admin) {
    const { topics } = await admin.fetchTopicMetadata()
    return Object.fromEntries(topics.map(({ name, partitions }) => [name, partitions.length]))
  },
  async create_topic(admin, { topic, partitions, config }) {
    const wanted = { topic, numPartitions: partitions, replicationFactor: 3, configEntries: entries(config) }
    if (!(await admin.createTopics({ topics: [wanted] }))) throw new Error('the topic already exists')
  },
  async add_partitions(admin, { topic, partitions }) {
    await admin.createPartitions({ topicPartitions: [{ topic, count: partitions }] })
  },
  async describe_config(admin, { topic }) {
    const { resources } = await admin.describeConfigs({ resources: [resource(topic)] })
    return Object.fromEntries(resources[0].configEntries.map((entry) => [entry.configName, entry.configValue]))
  },
  async alter_config(admin, { topic, config }) {
    await admin.alterConfigs({ resources: [{ ...resource(topic), configEntries: entries(config) }] })
  },
  async delete_records(admin, { topic, offset }) {
    // KafkaJS looks for the leader only in metadata that an earlier call has loaded.
    await admin.fetchTopicOffsets(topic)
    await admin.deleteTopicRecords({ topic, partitions: [{ partition: 0, offset: String(offset) }] })
  },
  async delete_topic(admin, { topic }) {
    await admin.deleteTopics({ topics: [topic] })
  },
  async groups(admin) {
    return (await admin.listGroups()).groups.map(({ groupId }) => groupId)
  },
  async describe_group(admin, { group }) {
    const [{ state, members }] = (await admin.describeGroups([group])).groups
    return { state, clients: members.map(({ clientId }) => clientId) }
  },
  async group_offsets(admin, { group, topic }) {
    const [{ partitions }] = await admin.fetchOffsets({ groupId: group, topics: [topic] })
    const committed = partitions.filter(({ offset }) => offset !== '-1')
    return Object.fromEntries(committed.map(({ partition, offset }) => [partition, Number(offset)]))
  },
  async delete_group(admin, { group }) {
    await admin.deleteGroups([group])
  },
}

async function answer(kafka, request) {
  const client =
    request.op === 'produce'
      ? kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner })
      : kafka.admin()
  await client.connect()
  try {
    return await OPERATIONS[request.op](client, request)
  } finally {
    await client.disconnect()
  }
}

module.exports = { answer }
