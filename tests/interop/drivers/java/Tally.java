import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.time.Duration;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.processor.TimestampExtractor;

/** A Kafka Streams application, which ../../test_streams.py describes. */
final class Tally {
  public static void main(String[] arguments) throws IOException {
    JsonNode options = Driver.JSON.readTree(arguments[1]);
    var streams = new KafkaStreams(topology(options), settings(arguments[0], options));
    streams.setUncaughtExceptionHandler(
        error -> {
          error.printStackTrace();
          // An error that Streams cannot get over must fail the test.
          Runtime.getRuntime().halt(1);
          return null;
        });
    streams.start();
  }

  private static Topology topology(JsonNode options) {
    int keys = options.get("keys").asInt();
    long startMs = options.get("start_ms").asLong();
    TimestampExtractor time = (record, previous) -> startMs + Long.parseLong((String) record.key());
    var builder = new StreamsBuilder();
    KStream<String, String> numbers =
        builder.stream(options.get("input").asText(), Consumed.<String, String>with(time))
            .mapValues((key, value) -> Integer.toString(Integer.parseInt(key)))
            .selectKey((key, number) -> Integer.toString(Integer.parseInt(number) % keys))
            .repartition();

    KStream<String, String> counts =
        numbers.groupByKey().count(Materialized.as("counts")).toStream().mapValues(n -> n.toString());
    counts.to(options.get("counts").asText());
    // After the sink, so that the count is already on its way.
    counts.foreach(
        (key, count) -> Hold.ifAsked(options, Map.of("event", "held", "key", key, "count", count)));

    // The grace outlasts all the input, so the order of arrival cannot change the result.
    var window = Duration.ofMillis(options.get("window_ms").asLong());
    var windows = JoinWindows.ofTimeDifferenceAndGrace(window, Duration.ofHours(1));
    var evens = numbers.filter((key, number) -> Integer.parseInt(number) % 2 == 0);
    var odds = numbers.filter((key, number) -> Integer.parseInt(number) % 2 == 1);
    evens.join(odds, (even, odd) -> even + " " + odd, windows).to(options.get("pairs").asText());
    return builder.build();
  }

  private static Properties settings(String bootstrap, JsonNode options) {
    var settings = new Properties();
    settings.put("bootstrap.servers", bootstrap);
    settings.put("application.id", options.get("name").asText());
    settings.put("group.instance.id", options.get("name").asText());
    settings.put("processing.guarantee", "exactly_once_v2");
    settings.put("replication.factor", 3);
    settings.put("state.dir", options.get("state").asText());
    settings.put("default.key.serde", Serdes.StringSerde.class);
    settings.put("default.value.serde", Serdes.StringSerde.class);
    // Every step of a count is then written, and not only the last before a commit.
    settings.put("statestore.cache.max.bytes", 0);
    settings.put("repartition.purge.interval.ms", 1000);
    return settings;
  }
}
