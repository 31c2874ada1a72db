import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Consumes, transforms and produces in transactions, as ../../test_exactly_once.py describes. */
final class Loop {
  private final JsonNode options;
  private final Random random;
  private final KafkaConsumer<String, String> consumer;
  private final KafkaProducer<String, String> producer;

  public static void main(String[] arguments) throws IOException {
    new Loop(arguments[0], Driver.JSON.readTree(arguments[1])).run();
  }

  private Loop(String bootstrap, JsonNode options) {
    this.options = options;
    random = new Random(options.get("seed").asLong());
    String name = options.get("name").asText();

    var reading = new HashMap<String, Object>();
    reading.put("bootstrap.servers", bootstrap);
    reading.put("group.id", name);
    reading.put("group.instance.id", name);
    reading.put("auto.offset.reset", "earliest");
    reading.put("enable.auto.commit", false);
    reading.put("isolation.level", "read_committed");
    reading.put("max.poll.records", options.get("batch").asInt());
    reading.put("fetch.max.wait.ms", 50);
    consumer = new KafkaConsumer<>(reading, new StringDeserializer(), new StringDeserializer());

    Map<String, Object> writing = Map.of("bootstrap.servers", bootstrap, "transactional.id", name);
    producer = new KafkaProducer<>(writing, new StringSerializer(), new StringSerializer());
  }

  private void run() {
    producer.initTransactions();
    consumer.subscribe(List.of(options.get("input").asText()));
    for (long number = 0; ; number++) {
      var records = consumer.poll(Duration.ofMillis(100));
      if (records.isEmpty()) {
        continue;
      }
      String id = ProcessHandle.current().pid() + "-" + number;
      String outcome = transact(id, records);
      Driver.print(Map.of("event", outcome, "transaction", id, "records", records.count()));
      if (!outcome.equals("committed")) {
        rewind(records.partitions());
      }
    }
  }

  private String transact(String id, ConsumerRecords<String, String> records) {
    String output = options.get("output").asText();
    producer.beginTransaction();
    try {
      for (var record : records) {
        String value = id + " " + record.value().toUpperCase(Locale.ROOT);
        producer.send(new ProducerRecord<>(output, record.partition(), record.key(), value));
      }
      // Or an abort would drop the records before any broker had them.
      producer.flush();
      producer.sendOffsetsToTransaction(records.nextOffsets(), consumer.groupMetadata());
      Hold.ifAsked(options, Map.of("event", "held", "transaction", id, "records", records.count()));
      if (random.nextDouble() >= options.get("abort_share").asDouble()) {
        producer.commitTransaction();
        return "committed";
      }
    } catch (KafkaException error) {
      error.printStackTrace();
      // After a fatal error this throws too, and ends the process.
      producer.abortTransaction();
      return "failed";
    }
    producer.abortTransaction();
    return "aborted";
  }

  /** Asks the broker, so that records go missing if it kept an aborted transaction's offsets. */
  private void rewind(Set<TopicPartition> partitions) {
    var committed = consumer.committed(partitions);
    for (var partition : partitions) {
      var position = committed.get(partition);
      consumer.seek(partition, position == null ? 0 : position.offset());
    }
  }
}
