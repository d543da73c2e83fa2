"""Workloads from CSV and JSON files, and from flags."""

import pytest

from tests.helpers import GEMM, cli
from tests.workloads.listed import request, sizes
from tuner.files import MOST_BYTES
from tuner.workloads.listing import list_workloads

EXPECTED = [
    GEMM.workload((64, 4096, 11008), "bf16"),
    GEMM.workload((1, 512, 256), "fp8", {"bias": True}, "2:4"),
]
CLEAN = "m,n,k,dtype,sparsity,bias\n64,4096,11008,bf16,,\n1,512,256,fp8,2:4,true\n"
JSON = (
    '{"m": 64, "n": 4096.0, "k": "11008", "dtype": "bf16"}',
    '{"shape": [1, 512, 256], "dtype": "fp8", "sparsity": "2:4", "options": {"bias": true}}',
)


def read(tmp_path, content, asked=None):
    path = tmp_path / "shapes.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list_workloads(asked or request(rows=()), files=[str(path)])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        f"Gr\N{LATIN SMALL LETTER O WITH DIAERESIS}ssen, 2026\n\n{CLEAN},,,,,\n".encode("cp1252"),
        f"sep=,\n{CLEAN}# again\n{CLEAN}",
        f"```csv\n{CLEAN}```\n",
        CLEAN.upper().replace(",", " , "),
        "M,N,K,Data Type,Pattern,Bias\n"
        '64,"4,096",1.1008E+04,torch.bfloat16\n1.0,512,256,e4m3,2_4,yes',
        "op,shape,dtype,sparsity,options\ngemm,64X4096X11008,bf16\nGEMM,1x512x256,fp8,2:4,bias=1",
        "| shape | dtype | sparsity | bias |\n|---|---|---|--:|\n| 64x4096x11008 | bf16 | | |\n"
        "| 1x512x256 | fp8 | 2:4 | 1 |",
        f"[{JSON[0]}, {JSON[1]}]",
        "\n".join(JSON),
        f'{{"name": "mine", "workloads": [{JSON[0]}, {JSON[1]}]}}'.encode("utf-8-sig"),
    ],
    ids=range(14),
)
def test_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize("format", ["csv", "json"])
def test_a_listing_reads_back(tmp_path, format):
    asked = request(rows=[4], dtypes=["int8"], sparsities=["6:8"])
    flags = ("--m", 4, "--dtype", "int8", "--sparsity", "6:8", "--target", "cuda", "--dry-run")
    text = cli("search", "--model", "qwen2.5-7b", "--via=patch", *flags, "--format", format).stdout
    assert read(tmp_path, text) == list_workloads(asked, model_names=["qwen2.5-7b"])


@pytest.mark.parametrize("column", ["outdtype", "OutDtype", "out-dtype", "Output Dtype"])
def test_a_column_is_known_however_its_words_are_joined(tmp_path, column):
    (workload,) = read(tmp_path, f"M,N,K,dtype,{column}\n8,16,32,torch.bfloat16,torch.float32")
    assert workload == GEMM.workload((8, 16, 32), "bf16", {"out_dtype": "fp32"})


TUNABLEOP = """Validator,PT_VERSION,2.11.0
GemmTunableOp_Half_TN,tn_512_8_256,Default,0.1
GemmAndBiasTunableOp_BFloat16_TN,tn_512_4_256_ld_256_256_512
GemmTunableOp_tf32_TN,tn_512_2_256_ld_256_256_512,Default,0.1
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_512_1_256_ld_256_256_512_rw_1_bias_None
GemmTunableOp_Half_NN,nn_512_8_256,Default,0.1
GemmStridedBatchedTunableOp_Half_TN,tn_512_8_256_B_4,Default,0.1
"""


@pytest.mark.parametrize("delimiter", ",;\t")
def test_the_results_of_tunableop(tmp_path, delimiter):
    asked = request(rows=())
    assert list(map(str, read(tmp_path, TUNABLEOP.replace(",", delimiter), asked))) == [
        "gemm 8x512x256 fp16",
        "gemm 4x512x256 bf16 bias=true",
        "gemm 2x512x256 fp32 allow_tf32=true",
        "gemm 1x512x256 fp8 out_dtype=fp16",
    ]
    assert "left out 2 batched or not TN, from line 6" in asked.notes[0]
    with pytest.raises(ValueError, match="line 8: it must start like"):
        read(tmp_path, f"{TUNABLEOP}GemmTunableOp_Half_TN,tn_512_8")


def test_flags_multiply_what_a_row_leaves_out(tmp_path):
    asked = request(rows=[1, 2], dtypes=["fp16"], sparsities=["dense", "2:4"])
    workloads = read(tmp_path, "layer,n,k,m\nup,8,32,\ndown,32,8,7\n", asked)
    assert sizes(workloads) == [(1, 8, 32), (2, 8, 32)] * 2 + [(7, 32, 8)] * 2
    assert asked.notes[0].endswith("ignored layer")
    assert read(tmp_path, "shape,dtype\n1x8x256,Q4_K")[0].op == "quant_gemv"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"PK\3\4\0\0 workbook", "save a spreadsheet as CSV"),
        ("64,64,64\n", "no header line"),
        ("m,n,k\n", "lists no workloads"),
        ("m,n,k,n\n1,2,3,4", "two columns named n"),
        ("m,n,k\n1,2,3\n1,2", "line 3: gemm needs k"),
        ("m,n,k\n1,4,8,3", "line 2: it has more cells"),
        ("m;n;k\n1;4.000;8", "line 2: n is 4.000, which may be thousands or decimals"),
        ("m,n,k\n1,2,8\n#N/A,2,8", "line 3: .*#N/A"),
        ("m,n,k\n1,2.5,8", "line 2: .*2.5"),
        ("m,n,k,dtype\n1,2,8,fp9", "line 2: .*fp9"),
        ('[{"m": 1, "n": 2, "k": true}]', "item 1: .*True"),
        ('[{"m": 1, "n": 2', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (" " * (MOST_BYTES + 1), "over 20 MiB"),
        ("m,n,k\n" + "1,2,3\n" * 50_001, "over 50,000 workloads"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "number"),
    [
        ("m,n,k,note\n1,4,096,512", "4,096"),
        ("m,n,k,note\n1,4,608,512", "4,608"),
        ("m,n,k,note\n1,512,11,008", "11,008"),
        ("m,n,k,note\n1,4,608,512,\n1,4096,512,up", "4,608"),
        ("m,n,k,note,owner\n1,4,608,512,up", "4,608"),
        ("m,n,k,dtype,note\n1,4,608,512,bf16", "4,608"),
        ("m,n,k,calls\n1,512,4,096\n1,4096,512,7", "4,096"),
        ("m,n,k,calls\n1,4,608,512,\n1,4096,512,7", "4,608"),
        ("m,n,k\n1,4,608,512", "4,608"),
        ("m,n,k\n1,4,096", "4,096"),
        ("n,k,m\n4,096,512", "4,096"),
        ("size,m,n,k,note\n1,500,64,8,32", "1,500"),
        ("shape,note\n1x512x4,608", "4,608"),
        ("op,n,m,k\nadd,4,608", "4,608"),
        ("op,m,k,group_size\nquantize_rows,1,4,096", "4,096"),
        ("m n k note\n1 4 608 512", "4 608"),
    ],
)
def test_a_number_that_the_delimiter_may_have_split_is_refused(tmp_path, content, number):
    plain = number.replace(",", "").replace(" ", "")
    with pytest.raises(ValueError, match=f"line 2: .*{number} .*write {plain} .*quotes"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    [
        "m,n,k\n1,128,256",
        "m,n,k,note\n1,128,256,up",
        "m,n,k,note\n1,128,256,",
        "m,n,k,ms\n1,128,256,1.5",
        "m,n,k,bias\n1,128,256,0",
        'm,n,k,calls\n"1","128","256","100"',
        "m,n,k,calls\n1, 128, 256, 100",
        "m;n;k;calls\n1;128;256;100",
        "m,n,k,calls\n1,128,256,100\n1,4096,512,7",
        "m,n,k,id\n1,128,256,001\n1,4096,4096,002",
    ],
)
def test_small_sizes_are_no_thousands(tmp_path, content):
    assert sizes(read(tmp_path, content))[0] == (1, 128, 256)


def test_squares_and_rows():
    squares = list_workloads(request(rows=(), dtypes=["bf16", "bfloat16"]), square=True)
    assert sizes(squares) == [(2**power,) * 3 for power in range(6, 15)]
    rows = list_workloads(request("gemm", rows=[1, 4]), shapes=["16x32"])
    assert sizes(rows) == [(1, 16, 32), (4, 16, 32)]
    with pytest.raises(ValueError, match="beside --m"):
        list_workloads(request("gemm"), shapes=["8x16x32"])
    with pytest.raises(ValueError, match="over 50,000"):
        list_workloads(request("gemm", rows=range(1, 10**9)), shapes=["16x32"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_unicode_is_not_taken_for_a_code_page(tmp_path, encoding):
    plain = "shape\n64x4096x4096\n"
    typed = plain.replace("x", "\N{MULTIPLICATION SIGN}").encode(encoding)
    assert read(tmp_path, typed) == read(tmp_path, plain)
