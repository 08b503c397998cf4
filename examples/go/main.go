// Streams an answer from a running orchestrator. `make go` in the folder above builds and runs it.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

func main() {
	address := os.Getenv("SPECSERVE_ADDRESS")
	if address == "" {
		address = "localhost:50050"
	}
	connection, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	stream, err := NewOrchestratorClient(connection).GenerateStream(ctx, &GenerateRequest{
		Messages:  []*Message{{Role: "user", Content: "Name three rivers."}},
		MaxTokens: proto.Uint32(40),
		Sampling:  &Sampling{Temperature: proto.Float32(0)},
	})
	if err != nil {
		log.Fatal(err)
	}
	for {
		part, err := stream.Recv()
		if err != nil {
			log.Fatal(err)
		}
		fmt.Print(part.Text)
		if part.FinishReason != "" {
			fmt.Printf("\n[%s]\n", part.FinishReason)
			return
		}
	}
}
