package h2

import (
	"net/http"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2/hpack"
)

// Header blocks are encoded without HPACK's dynamic table. So a connection keeps no encoder,
// and a block can be made ahead of time, added to, and sent in any order.

// emptyTable starts every block. It sets the table's size to zero, which no peer can find too large.
const emptyTable = 0x20

type encoder struct {
	hpack *hpack.Encoder
	block []byte
}

func (e *encoder) Write(p []byte) (int, error) {
	e.block = append(e.block, p...)
	return len(p), nil
}

var encoders = sync.Pool{New: func() any {
	e := new(encoder)
	e.hpack = hpack.NewEncoder(e)
	e.hpack.SetMaxDynamicTableSizeLimit(0)
	// The first field brings the change of size with it, and is thrown away.
	_ = e.hpack.WriteField(hpack.HeaderField{Name: ":status", Value: "200"})
	return e
}}

// appendField takes a name in lower case.
func appendField(block []byte, name, value string) []byte {
	e := encoders.Get().(*encoder)
	defer encoders.Put(e)
	e.block = block
	if len(block) == 0 {
		e.block = append(block, emptyTable)
	}
	_ = e.hpack.WriteField(hpack.HeaderField{Name: name, Value: value})
	block, e.block = e.block, nil
	return block
}

func appendStatus(block []byte, status int) []byte {
	return appendField(block, ":status", strconv.Itoa(status))
}

// appendValues leaves out what HTTP/2 cannot carry.
func appendValues(block []byte, name string, values []string) []byte {
	if len(values) == 0 || !httpguts.ValidHeaderFieldName(name) {
		return block
	}
	name = strings.ToLower(name)
	for _, value := range values {
		if httpguts.ValidHeaderFieldValue(value) && !isHopByHop(name, value) {
			block = appendField(block, name, value)
		}
	}
	return block
}

// appendHeader leaves out Content-Length, which is checked before it is sent.
func appendHeader(block []byte, header http.Header) []byte {
	for name, values := range header {
		if !strings.EqualFold(name, "Content-Length") {
			block = appendValues(block, name, values)
		}
	}
	return block
}

// appendTrailer leaves out the fields that may not follow a body, such as Content-Length.
func appendTrailer(block []byte, name string, values []string) []byte {
	if !httpguts.ValidTrailerHeader(name) {
		return block
	}
	return appendValues(block, name, values)
}
