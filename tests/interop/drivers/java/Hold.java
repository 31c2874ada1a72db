import com.fasterxml.jackson.databind.JsonNode;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.Semaphore;

/** Lets a test kill an application at a moment when its transaction is certainly open. */
final class Hold {
  /** If the file that `hold` names exists, prints the event and never returns. */
  static void ifAsked(JsonNode options, Map<String, ?> event) {
    if (Files.exists(Path.of(options.get("hold").asText()))) {
      Driver.print(event);
      new Semaphore(0).acquireUninterruptibly();
    }
  }
}
