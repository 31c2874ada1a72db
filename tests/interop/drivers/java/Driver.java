import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
import java.util.HashMap;
import java.util.Map;

/** The Java client, behind the contract in ../README.md. */
final class Driver {
  static final ObjectMapper JSON = new ObjectMapper();

  public static void main(String[] arguments) throws IOException {
    if (arguments.length > 1) {
      Member.run(arguments[0], JSON.readTree(arguments[1]));
      return;
    }
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      try {
        print(Collections.singletonMap("ok", Requests.answer(arguments[0], JSON.readTree(line))));
      } catch (Exception error) {
        print(Map.of("error", error.toString()));
      }
    }
  }

  /** The settings that reach the cluster, for a request or a member's options. */
  static Map<String, Object> connection(String bootstrap, JsonNode fields) {
    var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", bootstrap));
    fields.path("login").properties().forEach(e -> settings.put(e.getKey(), e.getValue().asText()));
    return settings;
  }

  static void print(Map<String, ?> fields) {
    JsonNode line = JSON.valueToTree(fields);
    System.out.println(line);
  }
}
