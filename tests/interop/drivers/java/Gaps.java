import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.LongDeserializer;
import org.apache.kafka.common.serialization.LongSerializer;

/**
 * Writes numbered records to every partition and reads them back, with the clients' and the JVM's
 * defaults. Each second it prints how many it has read, and the longest time from send to receipt
 * since the line before. It exits if a record fails, is missing or comes twice.
 *
 * <p>usage: Gaps BOOTSTRAP TOPIC PARTITIONS
 */
public final class Gaps {
  private static final long PAUSE_MS = 50;
  private static final long MAX_RUN_MS = 600_000;

  private Gaps() {}

  public static void main(String[] arguments) throws InterruptedException {
    Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0]);
    String topic = arguments[1];
    int partitions = Integer.parseInt(arguments[2]);
    var read = new AtomicLong();
    var longestMs = new AtomicLong();
    var reader = new Thread(() -> read(settings, topic, partitions, read, longestMs));
    reader.setUncaughtExceptionHandler((thread, error) -> fail(error));
    reader.setDaemon(true);
    reader.start();
    try (var producer = new KafkaProducer<>(settings, new LongSerializer(), new LongSerializer())) {
      for (long number = 0; number < MAX_RUN_MS / PAUSE_MS; number++) {
        for (int partition = 0; partition < partitions; partition++) {
          var record = new ProducerRecord<Long, Long>(topic, partition, null, number);
          producer.send(record, (metadata, error) -> fail(error));
        }
        if (number % (1000 / PAUSE_MS) == 0) {
          System.out.printf("read %d gap %d%n", read.get(), longestMs.getAndSet(0));
        }
        Thread.sleep(PAUSE_MS);
      }
    }
  }

  private static void read(
      Map<String, Object> settings, String topic, int count, AtomicLong read, AtomicLong longest) {
    var partitions = new TopicPartition[count];
    Arrays.setAll(partitions, partition -> new TopicPartition(topic, partition));
    var next = new long[count];
    try (var consumer =
        new KafkaConsumer<>(settings, new LongDeserializer(), new LongDeserializer())) {
      consumer.assign(List.of(partitions));
      consumer.seekToBeginning(List.of(partitions));
      while (true) {
        for (var record : consumer.poll(Duration.ofSeconds(1))) {
          if (record.value() != next[record.partition()]++) {
            throw new IllegalStateException("out of order: " + record);
          }
          read.incrementAndGet();
          longest.accumulateAndGet(System.currentTimeMillis() - record.timestamp(), Math::max);
        }
      }
    }
  }

  private static void fail(Throwable error) {
    if (error != null) {
      error.printStackTrace();
      Runtime.getRuntime().halt(1);
    }
  }
}
