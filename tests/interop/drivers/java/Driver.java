import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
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

  static void print(Map<String, ?> fields) {
    JsonNode line = JSON.valueToTree(fields);
    System.out.println(line);
  }
}
