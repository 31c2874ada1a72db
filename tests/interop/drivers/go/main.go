// Command driver puts franz-go behind the contract in ../README.md.
package main

import (
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"
)

type fields map[string]any

func main() {
	seeds := kgo.SeedBrokers(strings.Split(os.Args[1], ",")...)
	if len(os.Args) > 2 {
		var options memberOptions
		check(json.Unmarshal([]byte(os.Args[2]), &options))
		runMembers(seeds, options)
		return
	}
	input := json.NewDecoder(os.Stdin)
	for {
		var next request
		err := input.Decode(&next)
		if errors.Is(err, io.EOF) {
			return
		}
		check(err)
		if result, err := next.answer(seeds); err != nil {
			emit(fields{"error": err.Error()})
		} else {
			emit(fields{"ok": result})
		}
	}
}

var output sync.Mutex

func emit(line fields) {
	output.Lock()
	defer output.Unlock()
	check(json.NewEncoder(os.Stdout).Encode(line))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
