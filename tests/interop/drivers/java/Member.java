import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Semaphore;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RebalanceInProgressException;
import org.apache.kafka.common.serialization.StringDeserializer;

/** A consumer in a group. */
final class Member implements ConsumerRebalanceListener {
  private final Map<TopicPartition, OffsetAndMetadata> uncommitted = new HashMap<>();
  private volatile boolean stopping;

  static void run(String bootstrap, JsonNode options) {
    var member = new Member();
    var closed = new Semaphore(0);
    var onSignal =
        new Thread(
            () -> {
              member.stopping = true;
              closed.acquireUninterruptibly();
              // Or the JVM would report the signal as its exit status.
              Runtime.getRuntime().halt(0);
            });
    Runtime.getRuntime().addShutdownHook(onSignal);
    var text = new StringDeserializer();
    try (var consumer = new KafkaConsumer<>(settings(bootstrap, options), text, text)) {
      member.consume(consumer, options);
    } catch (RuntimeException error) {
      error.printStackTrace();
      Runtime.getRuntime().halt(1);
    }
    closed.release();
  }

  private void consume(KafkaConsumer<String, String> consumer, JsonNode options) {
    if (options.has("pattern")) {
      consumer.subscribe(new SubscriptionPattern(options.get("pattern").asText()), this);
    } else {
      consumer.subscribe(List.of(Driver.JSON.convertValue(options.get("topics"), String[].class)), this);
    }
    while (!stopping) {
      var records = consumer.poll(Duration.ofMillis(100));
      records.forEach(Member::print);
      for (var partition : records.partitions()) {
        uncommitted.put(partition, records.nextOffsets().get(partition));
      }
      try {
        if (!uncommitted.isEmpty()) {
          consumer.commitSync(Map.copyOf(uncommitted));
          uncommitted.clear();
        }
      } catch (RebalanceInProgressException | CommitFailedException error) {
        System.err.println("left for after the rebalance: " + error);
      }
    }
  }

  @Override
  public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
    print("assigned", partitions);
  }

  @Override
  public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
    uncommitted.keySet().removeAll(partitions);
    print("revoked", partitions);
  }

  private static Map<String, Object> settings(String bootstrap, JsonNode options) {
    var settings = Driver.connection(bootstrap, options);
    settings.put("group.id", options.get("group").asText());
    settings.put("client.id", options.get("client").asText());
    settings.put("group.protocol", options.get("protocol").asText());
    settings.put("auto.offset.reset", "earliest");
    settings.put("enable.auto.commit", false);
    if (options.has("instance")) {
      settings.put("group.instance.id", options.get("instance").asText());
    }
    String assignor = options.get("assignor").asText();
    if (options.get("protocol").asText().equals("consumer")) {
      settings.put("group.remote.assignor", assignor);
    } else {
      Class<?> type = assignor.equals("range") ? RangeAssignor.class : CooperativeStickyAssignor.class;
      settings.put("partition.assignment.strategy", type.getName());
      settings.put("heartbeat.interval.ms", 200);
    }
    return settings;
  }

  private static void print(String event, Collection<TopicPartition> partitions) {
    var byTopic = new HashMap<String, List<Integer>>();
    for (var partition : partitions) {
      byTopic.computeIfAbsent(partition.topic(), topic -> new ArrayList<>()).add(partition.partition());
    }
    Driver.print(Map.of("event", event, "partitions", byTopic));
  }

  private static void print(ConsumerRecord<String, String> record) {
    var fields = new HashMap<String, Object>();
    fields.put("event", "record");
    fields.put("topic", record.topic());
    fields.put("partition", record.partition());
    fields.put("offset", record.offset());
    fields.put("key", record.key());
    fields.put("value", record.value());
    Driver.print(fields);
  }
}
