import static java.util.stream.Collectors.toMap;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.GroupListing;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.StringSerializer;

/** Producing and administering. */
final class Requests {
  static Object answer(String bootstrap, JsonNode request) throws Exception {
    if (request.get("op").asText().equals("produce")) {
      produce(bootstrap, request);
      return null;
    }
    try (var admin = Admin.create(Driver.connection(bootstrap, request))) {
      return administer(admin, request);
    }
  }

  private static void produce(String bootstrap, JsonNode request) throws Exception {
    var settings = Driver.connection(bootstrap, request);
    settings.put("compression.type", request.get("codec").asText());
    var text = new StringSerializer();
    var answers = new ArrayList<Future<?>>();
    try (var producer = new KafkaProducer<>(settings, text, text)) {
      for (var record : request.get("records")) {
        answers.add(
            producer.send(
                new ProducerRecord<>(
                    request.get("topic").asText(),
                    record.get("partition").asInt(),
                    record.get("key").textValue(),
                    record.get("value").textValue())));
        Thread.sleep(request.path("pause_ms").asLong());
      }
    }
    for (var answer : answers) {
      answer.get();
    }
  }

  private static Object administer(Admin admin, JsonNode request) throws Exception {
    String topic = request.path("topic").asText();
    String group = request.path("group").asText();
    int partitions = request.path("partitions").asInt();
    var first = new TopicPartition(topic, 0);
    var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
    var config = new HashMap<String, String>();
    request.path("config").properties().forEach(e -> config.put(e.getKey(), e.getValue().asText()));

    return switch (request.get("op").asText()) {
      case "topics" ->
          admin.describeTopics(admin.listTopics().names().get()).allTopicNames().get().values().stream()
              .collect(toMap(found -> found.name(), found -> found.partitions().size()));
      case "create_topic" ->
          admin.createTopics(List.of(new NewTopic(topic, partitions, (short) 3).configs(config))).all().get();
      case "add_partitions" ->
          admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(partitions))).all().get();
      case "describe_config" -> {
        var values = new HashMap<String, String>();
        var found = admin.describeConfigs(List.of(resource)).all().get().get(resource);
        found.entries().forEach(entry -> values.put(entry.name(), entry.value()));
        yield values;
      }
      case "alter_config" -> {
        var changes = new ArrayList<AlterConfigOp>();
        config.forEach(
            (key, value) ->
                changes.add(new AlterConfigOp(new ConfigEntry(key, value), AlterConfigOp.OpType.SET)));
        yield admin.incrementalAlterConfigs(Map.of(resource, changes)).all().get();
      }
      case "delete_records" -> {
        var before = RecordsToDelete.beforeOffset(request.get("offset").asLong());
        yield admin.deleteRecords(Map.of(first, before)).lowWatermarks().get(first).get().lowWatermark();
      }
      case "delete_topic" -> admin.deleteTopics(List.of(topic)).all().get();
      case "groups" -> admin.listGroups().all().get().stream().map(GroupListing::groupId).toList();
      case "describe_group" -> {
        var found = admin.describeConsumerGroups(List.of(group)).all().get().get(group);
        var clients = found.members().stream().map(member -> member.clientId()).toList();
        yield Map.of("state", found.groupState().toString(), "clients", clients);
      }
      case "group_offsets" ->
          admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata().get().entrySet().stream()
              .collect(toMap(entry -> entry.getKey().partition(), entry -> entry.getValue().offset()));
      case "delete_offsets" -> admin.deleteConsumerGroupOffsets(group, Set.of(first)).all().get();
      case "delete_group" -> admin.deleteConsumerGroups(List.of(group)).all().get();
      default -> throw new IllegalArgumentException("unknown request: " + request);
    };
  }
}
